"""The fixtures that every test shares. tests/README.md is the manual."""

import itertools
import os
import shutil
import signal
from contextlib import closing

import pytest

from support import inner, samples
from support.chats import ClaudeChat
from support.cli import ACM, Cli
from support.herdr import Herdr
from support.mcp import Client
from support.repos import make_repo, write
from support.sandbox import Sandbox
from support.standin import StandIn
from support.warm import WARM_CHAT, Launcher, compiled

TEST_NUMBERS = itertools.count()  # pytest's own numbering lists every earlier test's folder
RAM_FOLDER = "/dev/shm"  # the tests are a tenth quicker there than on a disk
ROOM = 2 * 1024**3  # bytes


@pytest.fixture(scope="session", autouse=True)
def run_sandbox(tmp_path_factory):
    """Keep fixtures of a wider scope than one test away from the real home too."""
    with Sandbox(tmp_path_factory.mktemp("run")) as entered:
        yield entered


@pytest.fixture
def sandbox_root(tmp_path_factory, request):
    """Yield a folder with a short path, for sockets, and no word that a search could match.

    Only a failed test's is kept: together they would take 1.7 GB.
    """
    root = tmp_path_factory.mktemp(f"t{os.getpid()}-{next(TEST_NUMBERS)}", numbered=False)
    earlier_failures = request.session.testsfailed
    yield root
    if request.session.testsfailed == earlier_failures:
        shutil.rmtree(root, ignore_errors=True)  # pytest later clears what a test made read-only


@pytest.fixture(autouse=True)
def sandbox(sandbox_root):
    """Run every test in a Sandbox of its own, and yield it."""
    with Sandbox(sandbox_root) as entered:
        yield entered


@pytest.fixture
def tmp_path(sandbox):
    """Return an empty folder in the sandbox, so that processes started there end with the test."""
    (sandbox.root / "files").mkdir()
    return sandbox.root / "files"


@pytest.fixture
def home(sandbox):
    return sandbox.home


@pytest.fixture
def state(sandbox):
    """Return acm's default state folder, not yet made."""
    return sandbox.state


@pytest.fixture(scope="session")
def model_project(run_sandbox):
    """Return what `project` copies, which is quicker than making a repository.

    That is each file's content, or None for a folder, by its relative path. Parents come first.
    """
    folder = make_repo(run_sandbox.root / "trip")
    contents = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix != ".sample":
            name = str(path.relative_to(folder))
            contents[name] = path.read_bytes() if path.is_file() else None
    return contents


@pytest.fixture
def project(sandbox, model_project):
    """Return a git repository named trip, on main, with README.md committed."""
    folder = sandbox.root / "trip"
    folder.mkdir()
    for name, content in model_project.items():
        if content is None:
            os.mkdir(f"{folder}/{name}")
        else:
            with open(f"{folder}/{name}", "wb", buffering=0) as file:
                file.write(content)
    return folder


@pytest.fixture(scope="session")
def acm_file(run_sandbox, pytestconfig):
    """Return acm.py. Under --no-proc it is a copy that, as on macOS, knows processes only by ps."""
    if not pytestconfig.option.no_proc:
        return ACM
    return write(run_sandbox.root / "acm.py", inner.source_without_proc())


@pytest.fixture(scope="session")
def launcher(tmp_path_factory, pytestconfig, acm_file):
    """Yield a Python that has acm loaded, or None under --cold."""
    if pytestconfig.option.cold:
        yield None
        return
    with Sandbox(tmp_path_factory.mktemp("warm")) as place:
        folder = make_repo(place.root / "trip")
        samples.install(folder)
        actions = [{"run": "make", "output": "boom", "exit": 2}, {"edit": "a.py"}]
        turn = {"user": "Go to 京都. Never fly.", "assistant": "By train?", "actions": actions}
        ClaudeChat(folder, [turn, turn], id=WARM_CHAT)
    with closing(Launcher(acm_file, folder, place.environment())) as started:
        yield started


@pytest.fixture
def acm(project, sandbox, tmp_path_factory, launcher, acm_file, request):
    """Return the command line, run in the project."""
    cache = tmp_path_factory.getbasetemp() / "bytecode"  # one for all workers
    cache.mkdir(exist_ok=True)
    if not request.node.get_closest_marker("empty_home"):
        # Or each test's supervisors and registered commands would compile acm.py afresh.
        (sandbox.home / ".cache").mkdir(exist_ok=True)
        (sandbox.home / ".cache/acm").symlink_to(cache)
    return Cli(project, cache=cache, script=acm_file, launcher=launcher)


@pytest.fixture
def connect(acm):
    """Yield connect(agent, chat), which starts an MCP server and returns its Client."""
    clients = []

    def connect(agent=None, chat=None, *, protocol=None, roots=None, opened=True, **cli):
        client = Client(
            acm.using(**cli), agent, chat, protocol=protocol, roots=roots, opened=opened
        )
        clients.append(client)
        return client

    yield connect
    for client in clients:
        print(client.discard(), end="")  # pytest shows it when the test has failed


@pytest.fixture
def standin(sandbox):
    """Return standin(agent, *steps), which puts a stand-in for that agent on PATH."""
    return lambda agent, *steps, **options: StandIn(sandbox, agent, *steps, **options)


@pytest.fixture
def herdr(sandbox):
    """Put a fake herdr on PATH, and return the test's side of it."""
    return Herdr(sandbox)


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start Python afresh for every command")
    parser.addoption("--no-proc", action="store_true", help="have acm do without Linux's /proc")


def pytest_configure(config):
    """Restore the usual signals, and make a run with several workers quicker."""
    # A run in a shell's background, or under nohup, ignores one of these, as would every child.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if config.option.cold:
        config.option.pin = False  # so that processes which race do run at the same moment
    is_hurried = config.option.workers > 1 and not config.option.cold
    if is_hurried:
        compiled(ACM)  # once for all workers
    if is_hurried and can_hold_tests(RAM_FOLDER):
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", RAM_FOLDER)


def can_hold_tests(folder):
    """Return whether a folder has room and lets programs run, as a container's may not."""
    if not os.access(folder, os.W_OK):
        return False
    runs_programs = not os.statvfs(folder).f_flag & os.ST_NOEXEC
    return runs_programs and shutil.disk_usage(folder).free > ROOM
