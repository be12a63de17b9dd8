"""The hooks, run as the agents run them.

These are the very shell lines that setup wrote, with each agent's own payload.
"""

import contextlib
import json
import re
import shlex
import sqlite3
import time

import pytest

from support.chats import ClaudeChat, CodexChat
from support.cli import ACM
from support.hooks import EVENTS, MOMENTS, HookedChat, patch
from support.repos import git, make_repo, write
from support.sandbox import until

RULE = "Never book anything before 9 in the morning."


@pytest.fixture
def chat(acm, project):
    """chat(agent) is a new chat of an agent that has been set up."""
    acm("setup", *EVENTS)
    return lambda agent, id=None, folder=project: HookedChat(acm.using(cwd=folder), agent, id)


@pytest.fixture
def holder(connect):
    """A live Codex chat that holds plan.md and the folder hotels."""
    codex = connect("codex")
    codex.call("context", thread="Rework the plan", hold=["plan.md", "hotels"])
    return codex


def rows(path, sql):
    with contextlib.closing(sqlite3.connect(path, timeout=20)) as db, db:
        return db.execute(sql).fetchall()


# At the start


@pytest.mark.parametrize("agent", EVENTS)
def test_a_new_chat_is_told_the_long_notes_and_nothing_when_there_are_none(acm, chat, agent):
    assert chat(agent).fire("start", source="startup") == []
    acm("note", 'The budget is 500 € for "京都"', "--tier", "long")
    assert 'The budget is 500 € for "京都"' in chat(agent).told()


def test_only_this_projects_current_long_notes_are_told(acm, chat, project, tmp_path):
    old = acm.json("note", "The budget is 400", "--tier", "long")["id"]
    acm("note", "The budget is 500", "--tier", "long", "--supersedes", old)
    acm("note", "Waiting for the hotel")
    acm.using(cwd=make_repo(tmp_path / "other"))("note", "Use tabs", "--tier", "long")
    (project / "src").mkdir()
    notes = [
        line
        for line in chat("claude", folder=project / "src").told().split("\n")
        if line.startswith("- ")
    ]
    assert len(notes) == 1
    assert "The budget is 500" in notes[0]


def test_the_welcome_keeps_to_2000_bytes_and_counts_the_rest(chat, connect, project):
    codex = connect("codex")
    for number in range(40):
        codex.call(
            "note_add", text=f'Stop {number}: {"京都" * 10} "a"\n\\ \x1b[31m' * 5, tier="long"
        )
    for _ in range(3):
        CodexChat(project, [{"user": "旅行の計画" * 100}], "limit")
    told = chat("claude").told()
    assert len(told.encode()) <= 2000
    assert "\x1b" not in told
    assert told.count("\n- Stop") + int(re.search(r"(\d+) more notes", told)[1]) == 40


def test_open_threads_are_told_until_they_are_done(chat, holder):
    assert "Rework the plan" in chat("claude").told()
    holder.call("context", done=True)
    assert chat("claude").told() == ""


def test_a_chat_that_hit_its_limit_is_offered_until_it_is_continued(chat, connect, project):
    CodexChat(project, [{"user": "Find a hotel", "assistant": "Found."}])
    CodexChat(project, [{"user": "Rent a car"}], "limit", at=time.time() - 60 * 86400)
    stopped = CodexChat(project, [{"user": "Book the trains"}], "limit", at=time.time() - 300)
    told = chat("claude").told()
    assert all(words in told for words in ("usage limit", "Book the trains", "resume", stopped.id))
    assert not re.search("hotel|Rent a car", told)
    connect("claude").call("resume", chat=stopped.id)
    assert "usage limit" not in chat("claude").told()


@pytest.mark.parametrize(("agent", "form"), [("claude", ClaudeChat), ("codex", CodexChat)])
def test_after_compaction_a_chat_gets_its_own_rules_back(chat, project, agent, form):
    said = ["Plan a weekend in Nara.", RULE, "Find a hotel."]
    own = form(project, [{"user": text, "assistant": "Done."} for text in said])
    form(project, [{"user": "Plan a week in Bern."}, {"user": "Never take a plane."}])
    assert RULE not in chat(agent, own.id).told(source="resume")
    told = chat(agent, own.id).told(source="compact")
    assert RULE in told
    assert "plane" not in told


@pytest.mark.parametrize("agent", ["claude", "codex", "copilot"])
def test_after_compaction_context_starts_over(acm, chat, connect, home, project, agent):
    acm("note", "The budget is 500", "--tier", "long")
    server = connect(agent)
    hooked = chat(agent, server.chat)
    assert "notes" in server.call("context")
    assert "notes" not in server.call("context")
    hooked.fire("compact", trigger="manual")
    if agent == "copilot":  # it has no event after a compaction but the next prompt
        now = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
        events = [
            ("session.start", {"sessionId": server.chat, "context": {"cwd": str(project)}}),
            ("user.message", {"content": "Plan a weekend in Nara."}),
            ("user.message", {"content": RULE}),
            ("session.compaction_complete", {"success": True, "summaryContent": "We planned."}),
        ]
        lines = [
            json.dumps({"type": kind, "data": data, "timestamp": now}) + "\n"
            for kind, data in events
        ]
        write(home / ".copilot/session-state" / server.chat / "events.jsonl", "".join(lines))
        assert RULE in hooked.told("userPromptSubmitted", prompt="Go on")
        assert hooked.told("userPromptSubmitted", prompt="Go on") == ""
    else:
        assert "The budget is 500" in hooked.told(source="compact")
    assert "notes" in server.call("context")


def test_a_compression_that_gemini_only_announced_brings_nothing_back(acm, chat):
    acm("note", "The budget is 500", "--tier", "long")
    gemini = chat("gemini")
    gemini.fire("compact", trigger="auto")
    assert gemini.fire("BeforeAgent", prompt="Go on") == []
    assert gemini.runs


def test_a_chat_in_the_home_folder_is_told_nothing(acm, chat, home):
    acm("note", "The budget is 500", "--tier", "long")
    assert chat("claude", folder=home).told() == ""


def test_hooks_use_the_store_that_setup_was_given(acm, chat, tmp_path):
    work = acm.using(flags=("--home", tmp_path / "it's mine", "--profile", "work"))
    work("setup", "claude")
    work("note", "The budget is 500", "--tier", "long")
    acm("note", "The budget is 400", "--tier", "long")
    assert re.findall(r"budget is \d+", chat("claude").told()) == ["budget is 500"]


# Before an edit


@pytest.mark.parametrize("agent", EVENTS)
def test_a_held_file_is_refused_with_who_holds_it_until_the_user_frees_it(acm, chat, holder, agent):
    other = chat(agent)
    reason = other.edit("plan.md")
    assert all(
        words in reason
        for words in ("plan.md", "codex", "Rework the plan", "acm context --release plan.md")
    )
    assert other.edit("README.md") == ""
    acm("context", "--release", "plan.md")
    assert other.edit("plan.md") == ""
    assert other.edit("hotels/nara.md")


def test_every_way_to_name_a_held_file_is_refused(chat, holder, project, tmp_path):
    (tmp_path / "link").symlink_to(project)
    (project / "src").mkdir()
    plan = str(project / "plan.md")
    moved = patch("*** Update File: README.md", "*** Move to: plan.md")
    calls = [
        ("claude", "Write", {"file_path": plan, "content": "x" * 2_000_000}),
        ("claude", "Write", {"file_path": str(tmp_path / "link/plan.md")}),
        ("claude", "NotebookEdit", {"notebook_path": str(project / "hotels/prices.ipynb")}),
        (
            "codex",
            "apply_patch",
            {"command": patch("*** Add File: new.md", "+a", "*** Delete File: plan.md")},
        ),
        ("codex", "apply_patch", {"command": moved}),
        ("gemini", "replace", {"file_path": plan}),
        ("cursor", "StrReplace", {"path": plan}),
        ("cursor", "Delete", {"path": plan}),
        ("copilot", "create", json.dumps({"path": plan})),
        ("copilot", "apply_patch", moved),
    ]
    assert [call[:2] for call in calls if not chat(call[0]).refusal(*call[1:])] == []
    assert chat("codex", folder=project / "src").edit("../plan.md")
    assert chat("claude", folder=tmp_path).edit(plan)


def test_reading_a_held_file_and_editing_its_namesakes_go_ahead(chat, holder, project, tmp_path):
    assert chat("copilot").refusal("view", {"path": str(project / "plan.md")}) == ""
    assert chat("cursor").refusal("Read", {"path": str(project / "plan.md")}) == ""
    assert [
        chat("claude").edit(name) for name in ("plan.md.bak", "hotels2/a.md", "src/plan.md")
    ] == [""] * 3
    git(project, "worktree", "add", "--quiet", tmp_path / "second")
    assert chat("claude", folder=tmp_path / "second").edit("plan.md") == ""


@pytest.mark.parametrize("agent", EVENTS)
def test_no_chat_is_locked_out_by_its_own_hold(chat, connect, agent):
    server = connect(agent)  # Cursor and Gemini do not tell the server which chat calls
    server.call("context", hold=["plan.md"])
    assert connect("codex").call("context", hold=["plan.md"])["busy"]
    assert chat(agent, server.chat).edit("plan.md") == ""


def test_an_edit_from_an_unknown_chat_goes_ahead(chat, holder):
    assert chat("claude", id="").edit("plan.md") == ""


def test_a_hold_ends_with_its_server(chat, holder):
    assert chat("claude").edit("plan.md")
    holder.process.kill()
    holder.process.wait()
    assert chat("claude").edit("plan.md") == ""


def test_the_edit_hook_makes_no_store(chat, state):
    assert chat("claude").edit("plan.md") == ""
    assert not list(state.glob("*.sqlite3"))


# At stop, before compaction and at the end


@pytest.mark.parametrize("moment", ["stop", "compact", "end", "StopFailure"])
def test_the_chat_is_indexed_in_the_background(acm, chat, project, sandbox, moment):
    own = ClaudeChat(project, [{"user": "Find a ryokan in Nara", "assistant": "Found one."}])
    assert chat("claude", own.id).fire(moment) == []
    until(lambda: not sandbox.processes())
    own.path.unlink()
    assert "ryokan" in acm.json("search", "ryokan", "--in", "chats")["hits"][0]["text"]


def test_the_agent_does_not_wait_for_the_index(acm, chat, project, sandbox, state):
    own = ClaudeChat(project, [{"user": "Find a hotel", "assistant": "Found one."}])
    acm("index")
    own.add([{"user": "Find a ryokan in Nara", "assistant": "Found one."}])
    with contextlib.closing(sqlite3.connect(state / "chats.sqlite3")) as db:
        db.execute("BEGIN IMMEDIATE")
        claude = chat("claude", own.id)
        claude.fire("stop")
        assert claude.runs[0].stderr == b""
        assert [one for one in sandbox.processes() if " index " in one.command]


@pytest.mark.parametrize("agent", ["codex", "claude", "copilot"])
def test_holds_outlast_a_turn_and_end_with_the_chat(chat, connect, agent):
    server = connect(agent)
    server.call("context", hold=["plan.md"])
    chat(agent, server.chat).fire("stop")
    chat(agent).fire("end", reason="other")
    assert chat("gemini").edit("plan.md")
    chat(agent, server.chat).fire("end", reason="clear")
    assert chat("gemini").edit("plan.md") == ""


# Failing open


def test_every_hook_lets_the_agent_carry_on_when_acm_or_python_has_gone(
    acm, chat, holder, sandbox, tmp_path
):
    script = write(tmp_path / "acm.py", ACM.read_bytes())
    acm.using(script=script)("setup", *EVENTS)
    for gone in (script, sandbox.bin / "python3"):
        gone.unlink()
        for one in map(chat, EVENTS):
            assert one.edit("plan.md") == ""
            assert one.runs
            assert [one.fire(moment) for moment in MOMENTS] == [[]] * len(MOMENTS)


@pytest.mark.parametrize(
    "stdin",
    [
        b"",
        b"\xff{",
        b"[]",
        b'{"session_id": 7, "cwd": [], "tool_name": "Edit", "tool_input": {"file_path": 7}}',
    ],
)
def test_a_payload_in_an_unknown_form_is_passed_over(chat, stdin):
    claude = chat("claude")
    for moment in ("start", "edit", "end"):
        assert claude.fire(moment, ["Edit"], stdin=stdin) == []
        assert b"Traceback" not in claude.runs[0].stderr


@pytest.mark.parametrize("fault", ["corrupt", "newer"])
def test_a_store_that_cannot_be_used_does_not_stop_the_agent(acm, chat, state, fault):
    acm("note", "The budget is 500", "--tier", "long")
    if fault == "corrupt":
        write(state / "memory.sqlite3", b"not a database" * 1000)
    else:
        rows(state / "memory.sqlite3", "PRAGMA user_version = 999")
    claude = chat("claude")
    assert claude.edit("plan.md") == ""
    assert [claude.fire(moment) for moment in ("start", "end")] == [[], []]
    assert b"Traceback" not in claude.runs[0].stderr


def test_hooks_answer_while_another_process_is_writing(acm, chat, holder, state):
    acm("note", "The budget is 500", "--tier", "long")
    with contextlib.closing(sqlite3.connect(state / "memory.sqlite3")) as db:
        db.execute("BEGIN IMMEDIATE")
        assert chat("claude").edit("plan.md")
        assert "The budget is 500" in chat("claude").told()


@pytest.mark.parametrize(
    "arguments", [[], ["start"], ["dance", "--harness", "claude"], ["edit", "--harness"]]
)
def test_a_hook_line_from_another_version_does_not_refuse(acm, project, arguments):
    assert acm("hook", *arguments, stdin=json.dumps({"session_id": "a", "cwd": str(project)})) == ""


# Not doubling up


@pytest.mark.parametrize("agent", ["cursor", "copilot"])
def test_an_agent_that_also_loads_claudes_hooks_hears_once(acm, chat, holder, home, agent):
    acm("note", "The budget is 500", "--tier", "long")
    both = chat(agent)
    both.loads.append((home, "claude", False))
    assert both.told().count("The budget is 500") == 1
    assert len(both.runs) == 2


def test_copilot_speaking_claudes_dialect_is_not_taken_for_claude(acm, chat, connect):
    acm("note", "The budget is 500", "--tier", "long")
    copilot = connect("copilot")
    copilot.call("context", hold=["plan.md"])
    disguised = chat("claude", copilot.chat)
    assert disguised.fire("start", source="new", timestamp="2026-12-25T10:45:00.000Z") == []
    edit = {
        "tool_name": "Edit",
        "tool_input": {"path": "plan.md"},
        "timestamp": "2026-12-25T10:45:00.000Z",
    }
    assert disguised.fire("edit", ["Edit"], **edit) == []


@pytest.mark.parametrize("agent", EVENTS)
def test_the_users_and_the_projects_hooks_together_speak_once(acm, chat, project, sandbox, agent):
    write(sandbox.bin / "acm", f'#!/bin/sh\nexec {shlex.join(acm.argv())} "$@"\n').chmod(0o755)
    acm("setup", agent, "--scope", "project")
    acm("note", "The budget is 500", "--tier", "long")
    both = chat(agent)
    both.loads.append((project, agent, True))
    assert both.told().count("The budget is 500") == 1
    assert len(both.runs) == 2
    acm("setup", agent, "--no-hooks")
    assert both.told().count("The budget is 500") == 1
    assert len(both.runs) == 1
