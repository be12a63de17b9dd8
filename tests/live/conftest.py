"""Confine every live test to one loopback-only namespace and one throwaway home.

The test runs there whole, with all that it starts.
"""

import shutil

import pytest

from rig.stage import new_root, stage, upgrade_opencode
from support.live import Rig
from support.terminal import trust_codex_hooks


@pytest.fixture
def sandbox_root(request):
    """Outside /tmp, which Codex's sandbox may write to. A failed test's folder is kept."""
    root, failures = new_root(), request.session.testsfailed
    yield root
    if request.session.testsfailed == failures:
        shutil.rmtree(root)
    else:
        print(f"Kept {root}")


@pytest.fixture
def launcher():
    """None: its forks would be outside the test's namespace."""
    return None


@pytest.fixture(autouse=True)
def rig(sandbox, project):
    with stage(sandbox) as requests:
        yield Rig(project, requests)


@pytest.fixture
def agent(request, rig, sandbox):
    """Return an indirect parameter. For "opencode2", OpenCode 2.x takes the place of 1.x."""
    if request.param != "opencode2":
        return request.param
    upgrade_opencode(sandbox)
    rig.flags["opencode"] = ["--standalone"]  # or a service would outlive the run
    return "opencode"


@pytest.fixture
def hooked(acm, project, agent):
    """Set acm up, and do what the user must before the test's agent runs its hooks."""
    acm("setup")
    if agent == "codex":
        trust_codex_hooks(project)
