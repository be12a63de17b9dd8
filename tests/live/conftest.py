"""Confine every live test to one loopback-only namespace and one throwaway home.

The test runs there whole, with all that it starts.
"""

import shutil

import pytest

from rig.stage import new_root, stage
from support.live import Rig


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
