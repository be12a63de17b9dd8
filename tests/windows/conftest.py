"""Give each test a freshly started Windows with an empty profile, and no network."""

import shutil

import pytest

from rig.stage import loopback_only, new_root
from support.cli import ACM
from support.repos import make_repo, write
from support.wine import Machine, WindowsCli


@pytest.fixture(scope="session")
def installed(run_sandbox):
    root = new_root()
    machine = Machine(root / "prefix")
    with loopback_only():
        machine.make()
    yield machine
    shutil.rmtree(root)


@pytest.fixture(autouse=True)
def machine(installed, sandbox):
    shutil.rmtree(installed.home)
    installed.programs.mkdir(parents=True)
    (installed.home / "Temp").mkdir()
    with loopback_only():
        installed.switch_on()
        yield installed
        installed.switch_off()


@pytest.fixture
def home(machine):
    return machine.home


@pytest.fixture
def state(home):
    return home / ".agent-cowork-memory"


@pytest.fixture
def project(home):
    """Return a repository, which Linux's git has made."""
    return make_repo(home / "My Projects/voyage d'été")


@pytest.fixture
def acm(machine, home, project):
    script = write(home / "mes outils/acm.py", ACM.read_bytes())
    return WindowsCli(project, script=script, machine=machine)
