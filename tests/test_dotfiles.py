"""Keeping acm in dotfiles: `config --export`, and a setup that stays portable."""

import json
import shlex
import shutil
import subprocess

import pytest

from support.repos import make_repo, snapshot, write


def test_the_exported_commands_set_the_same_in_another_home(acm, home, sandbox, tmp_path):
    def settings(its_home):
        there = acm.using(cwd=its_home / "my trip", env={"HOME": its_home}, flags=flags)
        return there("config").replace(str(its_home), "~")

    flags = ("--profile", "work")
    for its_home in (home, tmp_path):
        make_repo(its_home / "my trip")
    here = acm.using(cwd=home / "my trip", flags=flags)
    assert here("config", "--export").startswith("#")
    here("config", "fallback", "claude", "gemini")
    here("config", "verify", "make test && echo 'it''s $DONE'")
    here("config", "exclude", home / "secret plans", "/srv/clients")
    here("config", "agents", "codex")
    here("config", "max_jobs", "2")
    here("config", "max_jobs", "--unset")
    script = here.using(cwd=home)("config", "--export")
    assert str(home) not in script
    assert "max_jobs" not in script
    write(sandbox.bin / "acm", f'#!/bin/sh\nexec {shlex.join(acm.argv())} "$@"\n').chmod(0o755)
    env = acm.using(env={"HOME": tmp_path}).environment()
    subprocess.run(["sh", "-ec", script], env=env, check=True, capture_output=True)
    assert settings(tmp_path) == settings(home)
    assert (
        here("config", "fallback", "--export")
        == "acm config fallback claude,gemini --profile=work\n"
    )


def test_the_setting_of_a_project_that_has_no_folder_here_is_a_comment(acm, tmp_path):
    gone = make_repo(tmp_path / "ferry")
    acm("config", "verify", "make\nmake test", "--repo", gone)
    shutil.rmtree(gone)
    expected = "# For ferry, which has no folder here: acm config verify 'make make test'\n"
    assert acm("config", "--export") == expected


@pytest.fixture
def vendored(acm, home):
    return acm.using(script=shutil.copy(acm.script, home / "acm.py"))


def settings_in(home):
    return {
        name: data
        for name, data in snapshot(home).items()
        if name.startswith((".codex", ".config"))
    }


def test_plain_setup_stays_portable_even_on_the_next_machine(vendored, home, state):
    vendored("setup", "codex", "--portable")
    before = settings_in(home)
    shutil.rmtree(state)
    assert "--no-portable" in vendored("setup", "codex")
    assert settings_in(home) == before
    vendored("setup", "claude")
    assert str(home) not in (home / ".claude.json").read_text()


def test_no_portable_goes_back_for_good(vendored, home):
    vendored("setup", "codex", "--portable")
    vendored("setup", "codex", "--no-portable")
    assert "portable" not in vendored("setup", "codex")
    assert str(home) in (home / ".codex/config.toml").read_text()


@pytest.mark.parametrize(
    ("command", "is_portable"),
    [
        (["python3", "-I", "-S", "-c", "…", "~/acm.py", "mcp"], True),  # as format 1 has it
        (["acm", "mcp"], True),
        (["python3", "/opt/acm.py", "mcp"], False),
        (["npx", "agent-cowork-memory", "mcp"], False),
    ],
)
def test_which_entries_count_as_portable(acm, home, command, is_portable):
    entry = {"command": command[0], "args": command[1:]}
    write(home / ".cursor/mcp.json", json.dumps({"mcpServers": {"acm": entry}}))
    assert ("stay portable" in acm("setup", "cursor")) == is_portable


@pytest.mark.parametrize(
    ("name", "before", "added", "kept"),
    [
        ("cli-config.json", {"permissions": {"allow": ["Shell(ls)"]}}, {"theme": "dark"}, {}),
        ("cli-config.json", {"version": 1, "editor": {}}, {"theme": "dark"}, {}),
        ("cli-config.json", {"editor": {}}, {"version": 2}, {}),
        ("hooks.json", {}, {"mine": True}, {"version": 1}),
    ],
)
def test_remove_takes_out_a_version_that_setup_added(acm, home, name, before, added, kept):
    path = write(home / ".cursor" / name, json.dumps(before))
    acm("setup", "cursor")
    write(path, json.dumps(json.loads(path.read_text()) | added))
    acm("setup", "cursor", "--remove")
    assert json.loads(path.read_text()) == before | added | kept
