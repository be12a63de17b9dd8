"""acm is one file: a lone copy, a symlink and `make install` all work, far from the checkout."""

import json
import shutil
import subprocess

import pytest

from support.chats import CodexChat
from support.cli import ACM
from support.outline import imported_modules
from support.repos import git, make_repo, write


@pytest.fixture
def lone(tmp_path):
    """A copy with nothing beside it."""
    return write(tmp_path / "my 工具/acm.py", ACM.read_bytes())


@pytest.fixture(autouse=True)
def chat(project):
    return CodexChat(
        project, [{"user": "Plan the Kyoto trip", "actions": [{"edit": "plan.md"}]}], "limit"
    )


def run(folder, *command):
    return subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, encoding="utf-8", check=True
    ).stdout


def gist(handoff):
    return handoff["messages"][0]["text"], handoff["files"], handoff["ended"]


GIST = ("Plan the Kyoto trip", ["plan.md"], "limit")


@pytest.mark.parametrize("linked", [False, True], ids=["copy", "symlink"])
def test_a_lone_copy_resumes_a_chat_and_leaves_nothing_beside_it(
    acm, connect, lone, tmp_path, linked
):
    (tmp_path / "acm").symlink_to(lone)
    how = {"cache": None, "script": tmp_path / "acm" if linked else lone}
    assert gist(acm.using(**how).json("resume")) == GIST
    assert gist(connect("claude", **how).call("resume", source="codex")) == GIST
    assert list(lone.parent.iterdir()) == [lone]


def test_the_projects_own_modules_are_not_imported(acm, lone, project):
    for name in ("json", "sqlite3", "argparse", "acm"):
        write(project / f"{name}.py", "raise SystemExit('the project was imported')")
    assert gist(acm.using(cache=None, script=lone).json("resume")) == GIST


@pytest.mark.parametrize("prefixed", [False, True], ids=["default", "PREFIX"])
def test_make_install_from_a_clone(home, project, tmp_path, prefixed):
    origin = make_repo(
        tmp_path / "origin",
        {name: (ACM.parent / name).read_bytes() for name in ("acm.py", "Makefile")},
    )
    git(tmp_path, "clone", origin.as_uri(), "clone")
    prefix = tmp_path / "my prefix" if prefixed else home / ".local"
    run(tmp_path / "clone", "make", "install", *[f"PREFIX={prefix}"] * prefixed)
    assert git(tmp_path / "clone", "status", "--porcelain") == ""
    for checkout in (origin, tmp_path / "clone"):
        shutil.rmtree(checkout)
    assert [path for path in prefix.rglob("*") if path.is_file()] == [prefix / "bin/acm"]
    printed = run(project, "sh", "-c", 'PATH="$0:$PATH" acm resume --json', prefix / "bin")
    assert gist(json.loads(printed)) == GIST


def test_the_file_says_how_to_run_it():
    opening = (
        "#!/usr/bin/env python3\n"
        '# /// script\n# requires-python = ">=3.9"\n# dependencies = []\n# ///\n'
    )
    assert ACM.read_text(encoding="utf-8").startswith(opening)


def test_it_imports_only_the_standard_library(tmp_path):
    tops = {name.partition(".")[0] for name in imported_modules()}
    tops -= {"compression", "msvcrt", "winreg"}  # 3.14's, and Windows's
    missing = (
        "import sys, importlib.util as u;"
        " print(*(name for name in sys.argv[1:] if not u.find_spec(name)))"
    )
    assert "sqlite3" in tops
    assert run(tmp_path, "python3", "-I", "-S", "-c", missing, *tops).split() == []
