"""Setup, the server, chats, notes, holds, hooks and damaged stores, on Windows's Python."""

import json
import os
import sqlite3
import time
from contextlib import closing

import pytest

from support.chats import ClaudeChat, CodexChat
from support.repos import write
from support.settings import AGENTS, command_of, entry, traces

RULE = "Never book a night bus to 京都"
JUNK = b"junk" * 3000


def hook(acm, event, agent, payload):
    """Return a hook's reply. Its input has the BOM that PowerShell adds."""
    done = acm.run("hook", event, "--harness", agent, stdin=f"\ufeff{json.dumps(payload)}\r\n")
    assert done.stderr == ""
    assert done.stdout.isascii()
    return json.loads(done.stdout or "{}")


def test_setup_registers_the_running_python_and_doctor_starts_it(acm, machine, home):
    before = traces(home)
    acm("setup", *AGENTS, "--no-hooks")
    acm("setup", "opencode")
    command = command_of(entry(home, "claude"))
    assert command[0] == machine.spelled(machine.python)
    checks = acm.json("doctor")["checks"]
    started = [check["subject"] for check in checks if "its command starts" in check["text"]]
    assert set(started) == set(AGENTS)
    assert {"state": "ok", "subject": "opencode", "text": "hooks are in place"} in checks

    server = acm.using(command=tuple(command)).connect("claude")
    note = server.call("note_add", text=RULE)["id"]
    assert (server.close(), server.stderr) == (0, "")
    assert acm.json("read", note)["text"] == RULE
    acm("setup", "--remove")
    assert traces(home) == before


def test_the_launcher_runs_an_update_of_the_same_size_and_date(acm, home):
    acm("setup", "claude", "--no-hooks")
    launched = acm.using(command=(*command_of(entry(home, "claude"))[:4], "--version"))
    version = launched().split()[1]
    date = acm.script.stat().st_mtime_ns
    acm.script.write_bytes(acm.script.read_bytes().replace(version.encode(), b"9.9.9", 1))
    os.utime(acm.script, ns=(date, date))
    assert launched().split() == ["acm", "9.9.9"]


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
def test_a_chat_is_resumed_with_its_paths_made_relative(acm, machine, home, project, form):
    folder = machine.spelled(project).replace("C:", "c:")  # as VS Code spells it
    turn = {"user": "Book the ferry", "actions": [{"edit": "docs/menú.md"}], "assistant": "Done."}
    chat = form(folder, [turn], "limit", home=home)
    text = chat.path.read_text().replace("/docs/men", "\\\\docs\\\\men")
    chat.path.write_text(text)
    handoff = acm.json("resume")
    assert (handoff["chat"], handoff["files"]) == (chat.id, ["docs/menú.md"])
    assert acm.json("search", "ferry")["hits"][0]["id"] == f"{chat.id}#1"


def test_codexs_long_form_of_a_folder_is_the_same_folder(acm, machine, home, project):
    long_form = "\\\\?\\" + machine.spelled(project)
    chats = [CodexChat(long_form, [{"user": f"Stop {n}"}], home=home) for n in range(55)]
    assert len(acm.json("chats", "--limit", 100)["chats"]) == 55
    with closing(sqlite3.connect(home / ".codex/state_5.sqlite")) as index, index:
        index.execute("CREATE TABLE threads (id, cwd)")
        index.executemany("INSERT INTO threads VALUES (?, ?)", [(c.id, long_form) for c in chats])
    assert len(acm.json("chats", "--limit", 100, "--profile", "afresh")["chats"]) == 55


def test_codexs_open_chat_is_seen_however_old_its_file_seems(acm, machine, home, project):
    turns = [{"user": "Book the ferry", "actions": [{"edit": "ferry.md"}]}]
    chat = CodexChat(machine.spelled(project), turns, "limit", home=home, at=time.time() - 30)
    os.utime(chat.path, (time.time() - 30 * 86400,) * 2)
    assert [one["chat"] for one in acm.json("context")["stopped"]] == [chat.id]


def test_a_chat_that_began_above_the_project_counts_by_its_edits(acm, machine, home, project):
    turn = {"user": "Book the ferry", "actions": [{"edit": f"{project.name}/plan.md"}]}
    chat = ClaudeChat(machine.spelled(project.parent).lower(), [turn], home=home, at=time.time())
    assert [one["chat"] for one in acm.json("chats")["chats"]] == [chat.id]


def test_notes_are_shared_through_context_md_and_turn_stale(acm, project):
    acm("share")
    note = acm.json("note", f"README.md says: {RULE}", "--tier", "long")["id"]
    assert RULE in (project / ".context/CONTEXT.md").read_text()
    write(project / "README.md", "changed")
    assert acm.json("context")["stale"] == [{"id": note, "files": ["README.md"]}]
    acm("forget", note, "--yes")
    assert acm.json("read", note, code=1)["error"] == "not_found"


def test_hooks_know_the_project_and_its_holds_by_every_spelling(acm, machine, project):
    acm("note", RULE, "--tier", "long")
    holder = acm.connect("codex")
    assert holder.call("context", hold=["Docs\\plan.md"])["held"][0]["path"] == "Docs/plan.md"
    usual = machine.spelled(project)
    slashed = usual.replace("\\", "/")[len("C:") :]
    spellings = [usual, usual.lower(), f"\\\\?\\{usual}", f"/c:{slashed}", f"/c{slashed}"]
    for number, folder in enumerate(spellings):
        chat = {"conversation_id": f"chat{number}", "workspace_roots": [folder]}
        assert RULE in hook(acm, "start", "cursor", chat)["additional_context"], folder
        slash = "/" if folder.startswith("/") else "\\"
        edit = {
            "tool_name": "Write",
            "tool_input": {"path": slash.join([folder, "docs", "PLAN.md"])},
        }
        assert hook(acm, "edit", "cursor", chat | edit)["permission"] == "deny", folder
    holder.close()
    assert hook(acm, "edit", "cursor", chat | edit) == {"permission": "allow"}


def test_a_users_mistake_is_not_logged_as_a_fault(acm, state):
    acm("note", RULE)
    acm.run("read", "n_0", code=1)
    assert not (state / "faults.log").exists()


def test_a_store_on_a_missing_drive_is_an_ordinary_failure(acm):
    assert acm.json("note", RULE, "--home", "Q:\\store", code=1)["error"] != "internal"


def test_a_repositorys_own_git_is_not_run(acm, machine, home, project):
    write(project / "git.exe", machine.python.read_bytes())
    (check,) = [one for one in acm.json("doctor")["checks"] if one["subject"] == "git"]
    assert check["text"].startswith("not installed")


def test_a_damaged_archive_is_set_aside_and_made_again(acm, machine, home, project, state):
    chat = ClaudeChat(machine.spelled(project), [{"user": "Book the ferry"}], home=home)
    acm("index")
    write(state / "chats.sqlite3", JUNK)
    acm.run("index", code=None)
    assert acm.json("search", "ferry")["hits"][0]["id"] == f"{chat.id}#1"
    assert JUNK in [path.read_bytes() for path in state.glob("chats.sqlite3.corrupt-*")]


@pytest.mark.parametrize("sound_bytes", [0, 8192])
def test_a_damaged_memory_is_restored(acm, state, sound_bytes):
    note = acm.json("note", RULE)["id"]
    backup = acm.json("backup")["path"]
    path = state / "memory.sqlite3"
    write(path, path.read_bytes()[:sound_bytes].ljust(path.stat().st_size, b"\xff"))
    acm("restore", backup)
    assert acm.json("read", note)["text"] == RULE


def test_a_damaged_memory_that_a_server_has_open_says_to_close_the_agents(acm, state):
    server = acm.connect("codex")
    acm("note", RULE)
    backup = acm.json("backup")["path"]
    server.call("note_search", query="bus")
    path = state / "memory.sqlite3"
    with path.open("r+b") as file:
        file.seek(8192)
        file.write(b"\xff" * (path.stat().st_size - 8192))
    assert "Close the agents" in acm.run("restore", backup, code=1).stderr
    server.close()
    acm("restore", backup)
    assert RULE in acm("search", "bus")
