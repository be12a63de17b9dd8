"""A sub-agent's edits are its chat's, and what it was sent to do, and reported, can be found."""

import time

import pytest

from support.reading import check_chat, events, hits, listing, typed
from support.scenes import ASK, ASKED, scene

AGENTS = ["claude", "codex", "codex-legacy", "copilot", "cursor", "gemini", "opencode"]
ERRAND = "Compare the hotels near the station."
REPORT = "The ryokan is the cheapest."
SENT = f"assistant (to sub-agent): {ERRAND}"
REPORTED = f"summary (author sub-agent): {REPORT}"


def delegating(agent, project):
    """A finished chat that edited one file itself, and another through a sub-agent."""
    chat = scene(agent, project)
    chat.edit("trip.md")
    helper = chat.send_off(ERRAND)
    helper.edit("inns.md")
    chat.hear_back(helper, REPORT)
    chat.say("Arranged.")
    return chat


@pytest.mark.parametrize("agent", AGENTS)
def test_a_sub_agents_edits_are_the_chats_but_its_errand_is_not_the_users(acm, project, agent):
    chat = delegating(agent, project)
    handoff = acm.json("resume", chat.id)
    assert handoff["files"] == ["trip.md", "inns.md"]
    assert typed(handoff) == [ASK]
    assert handoff["ended"] == "done"
    assert list(listing(acm)) == [chat.id]


@pytest.mark.parametrize("agent", ["codex", "codex-legacy"])
def test_only_a_sub_agents_files_are_being_edited(acm, project, agent):
    chat = scene(agent, project)
    chat.clock.now = time.time() - 60
    chat.send_off(ERRAND).edit("inns.md")
    assert [edit["path"] for edit in acm.json("context")["editing"]] == ["inns.md"]


def test_a_sub_agents_patch_that_moves_nothing_edits_only_its_file(acm, project):
    chat = scene("opencode", project)
    chat.clock.now = time.time() - 60
    patched = {"files": [{"filePath": str(project / "inns.md"), "type": "update"}]}
    chat.send_off(ERRAND).use("apply_patch", {}, metadata=patched)
    assert [edit["path"] for edit in acm.json("context")["editing"]] == ["inns.md"]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_sub_agents_errand_and_edit_are_found_once(acm, project, agent):
    delegating(agent, project)
    assert hits(acm, "station") == [SENT]
    assert hits(acm, "inns") == ["edit: inns.md"]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_sub_agents_report_is_found_once(acm, project, agent):
    delegating(agent, project)
    assert hits(acm, "ryokan") == [REPORTED]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_sub_agent_that_is_still_at_work_shows_each_new_edit(acm, project, agent):
    chat = scene(agent, project)
    helper = chat.send_off(ERRAND)
    helper.edit("inns.md")
    assert hits(acm, "inns") == ["edit: inns.md"]
    helper.edit("hostels.md")
    assert hits(acm, "hostels") == ["edit: hostels.md"]
    check_chat(acm, chat.id, "unfinished", [ASKED, SENT, "edit: inns.md", "edit: hostels.md"])


@pytest.mark.parametrize("agent", AGENTS)
def test_a_sub_agents_edit_stands_in_the_turn_that_sent_it(acm, project, agent):
    chat = delegating(agent, project)
    chat.ask("Thanks.")
    found = events(acm, chat.id)
    assert found.index(SENT) < found.index("edit: inns.md") < found.index("assistant: Arranged.")


@pytest.mark.parametrize(
    "agent", ["claude", "codex", "codex-legacy", "copilot", "gemini", "opencode"]
)
def test_a_sub_agents_talk_failures_and_refused_edits_are_not_the_chats(acm, project, agent):
    chat = scene(agent, project)
    helper = chat.send_off(ERRAND)
    helper.say("Let me look.")
    helper.run("make test", "no rooms", exit=2)
    helper.refuse_edit("inns.md")
    check_chat(acm, chat.id, "unfinished", [ASKED, SENT])


@pytest.mark.parametrize("agent", AGENTS)
def test_another_chats_sub_agent_is_not_this_chats(acm, project, agent):
    delegating(agent, project)
    check_chat(acm, scene(agent, project).id, "unfinished", [ASKED])


@pytest.mark.parametrize("agent", ["codex", "codex-legacy", "copilot", "opencode"])
def test_the_edits_of_a_sub_agents_own_sub_agent_are_the_chats(acm, project, agent):
    chat = scene(agent, project)
    chat.send_off(ERRAND).send_off("Ring the ryokan.").edit("calls.md")
    check_chat(acm, chat.id, "unfinished", [ASKED, SENT, "edit: calls.md"])


# Claude Code's other ways


def progress(chat, record):
    """A sub-agent's row, as older versions repeat it in the chat's own file."""
    return chat.chat.record(
        {"type": "progress", "data": {"message": record, "type": "agent_progress"}}
    )


def test_edits_of_a_sub_agent_that_older_claude_wrote_into_the_chats_own_file(acm, project):
    chat = scene("claude", project)
    rows = [*chat.chat.edit({"edit": "inns.md"}), *chat.chat.run({"run": "make test", "exit": 2})]
    chat.play(row | {"isSidechain": True} for row in rows)
    check_chat(acm, chat.id, "unfinished", [ASKED, "edit: inns.md"])


def test_edits_of_a_sub_agent_that_only_progress_rows_record(acm, project):
    chat = scene("claude", project)
    chat.play([progress(chat, row) for row in chat.chat.edit({"edit": "inns.md"})])
    check_chat(acm, chat.id, "unfinished", [ASKED, "edit: inns.md"])


def test_an_edit_in_both_the_progress_rows_and_the_sub_agents_file_is_there_once(acm, project):
    chat = scene("claude", project)
    helper = chat.send_off(ERRAND)
    rows = list(helper.chat.edit({"edit": "inns.md"}))
    helper.play(rows)
    chat.play(progress(chat, row) for row in rows)
    assert events(acm, chat.id) == [ASKED, SENT, "edit: inns.md"]


def test_a_sub_agent_in_the_background_reports_by_a_notice(acm, project):
    chat = scene("claude", project)
    notice = (
        "<task-notification>\n<task-id>a1</task-id>\n<status>completed</status>\n"
        f"<summary>Agent completed</summary>\n<result>{REPORT}</result>\n</task-notification>"
    )
    chat.use(
        "Agent",
        {"prompt": ERRAND},
        "Async agent launched.",
        {"status": "async_launched", "agentId": "a1"},
    )
    chat.queue("enqueue", notice)
    chat.queue("dequeue")
    chat.inject(notice)
    assert events(acm, chat.id) == [ASKED, SENT, REPORTED]


# Codex's


def test_a_report_that_codex_was_not_waiting_for(acm, project):
    chat = scene("codex", project)
    chat.notify(chat.send_off(ERRAND), REPORT)
    assert events(acm, chat.id) == [ASKED, SENT, REPORTED]


def test_an_encrypted_errand_is_given_by_its_name(acm, project):
    chat = scene("codex", project)
    chat.use("spawn_agent", {"task_name": "hotels", "message": "gAAAAAB" + "x" * 80}, "{}")
    assert events(acm, chat.id) == [ASKED, "assistant (to sub-agent): hotels"]
