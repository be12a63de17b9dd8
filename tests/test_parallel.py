"""A run in several workers tells what a run in one does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.repos import write

TESTS = """
def test_right():
    assert 6 * 7 == 42

def test_wrong():
    assert {"day": "Monday"} == {"day": "Friday"}
"""


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_failed_comparison_shows_what_differs(tmp_path, workers):
    write(tmp_path / "test_days.py", TESTS)
    command = [sys.executable, "-B", "-m", "pytest", "-p", "parallel", "--workers", workers]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")
    assert "{'day': 'Monday'} != {'day': 'Friday'}" in run.stdout
    assert "1 failed, 1 passed" in run.stdout
    assert run.returncode == 1
