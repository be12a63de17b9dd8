"""A tool that the user refused did not run, and what they typed in refusing it is theirs."""

import json

import pytest

from support.reading import check_chat, events, hits, listing, typed
from support.scenes import ASK, ASKED, scene

WORDS = "Never book a night bus.\nTake the ferry."
# In the others, a refusal ends the turn.
TAKE_WORDS = ["claude", "claude-older", "copilot", "opencode"]
RECORD_REFUSALS = [*TAKE_WORDS, "codex", "codex-legacy", "gemini"]


@pytest.mark.parametrize("agent", TAKE_WORDS)
def test_words_that_refuse_a_command_are_the_users(acm, project, agent):
    chat = scene(agent, project)
    chat.refuse_command("./book bus", WORDS)
    chat.say("Understood.")
    expected = [ASKED, "attempt: ./book bus\nrefused", f"user: {WORDS}", "assistant: Understood."]
    check_chat(acm, chat.id, "done", expected)
    assert hits(acm, "ferry") == [f"user: {WORDS}"]


@pytest.mark.parametrize("agent", TAKE_WORDS)
def test_words_that_refuse_an_edit_are_the_users(acm, project, agent):
    chat = scene(agent, project)
    chat.refuse_edit("bus.md", WORDS)
    check_chat(
        acm, chat.id, "unfinished", [ASKED, "attempt: edit bus.md\nrefused", f"user: {WORDS}"]
    )


@pytest.mark.parametrize("agent", TAKE_WORDS)
def test_words_that_refuse_any_other_tool_are_the_users(acm, project, agent):
    chat = scene(agent, project)
    chat.refuse_reading("diary.md", WORDS)
    assert typed(acm.json("resume", chat.id)) == [ASK, WORDS]


@pytest.mark.parametrize("agent", ["claude", "copilot", "gemini", "opencode"])
def test_a_refusal_to_show_a_file_is_not_an_attempt_to_edit_it(acm, project, agent):
    chat = scene(agent, project)
    chat.refuse_reading("diary.md")
    assert events(acm, chat.id) == [ASKED]


@pytest.mark.parametrize("agent", RECORD_REFUSALS)
def test_a_refused_command_has_neither_failed_nor_worked(acm, project, agent):
    chat = scene(agent, project)
    chat.refuse_command("make test")
    handoff = acm.json("resume", chat.id)
    assert handoff["actions"] == [{"n": 2, "tried": "make test", "outcome": "refused"}]
    assert not handoff.keys() & {"failed", "commands"}
    assert typed(handoff) == [ASK]


@pytest.mark.parametrize("agent", RECORD_REFUSALS)
def test_a_refused_edit_changed_no_file(acm, project, agent):
    chat = scene(agent, project)
    chat.refuse_edit("bus.md")
    handoff = acm.json("resume", chat.id)
    assert handoff["actions"] == [{"n": 2, "tried": "edit bus.md", "outcome": "refused"}]
    assert "files" not in handoff
    assert typed(handoff) == [ASK]


@pytest.mark.parametrize("agent", RECORD_REFUSALS)
def test_a_refusal_does_not_hide_the_failure_before_it(acm, project, agent):
    chat = scene(agent, project)
    chat.run("make test", "no seats", exit=2)
    chat.refuse_command("make clean")
    failed = acm.json("resume", chat.id)["failed"]
    assert (failed["command"], failed["exit"]) == ("make test", 2)


@pytest.mark.parametrize("agent", RECORD_REFUSALS)
def test_a_command_that_prints_the_words_of_a_refusal_did_run(acm, project, agent):
    chat = scene(agent, project)
    output = (
        "The user doesn't want to proceed: rejected by user. User feedback: no."
        " And the user said:\nGo away."
    )
    chat.run("./replay log", output, exit=3)
    handoff = acm.json("resume", chat.id)
    assert handoff["failed"]["exit"] == 3
    assert typed(handoff) == [ASK]


def test_a_command_that_a_server_rejected_has_failed_in_codexs_oldest_form_of_output(acm, project):
    chat = scene("codex-legacy", project)
    output = {"output": "push rejected due to a hook", "metadata": {"exit_code": 1}}
    chat.use("shell", {"command": ["bash", "-lc", "git push"]}, json.dumps(output))
    assert events(acm, chat.id) == [
        ASKED,
        "command: git push\n(exit 1)\npush rejected due to a hook",
    ]


@pytest.mark.parametrize("agent", TAKE_WORDS)
def test_a_refusals_words_are_not_listed_as_the_last_request(acm, project, agent):
    chat = scene(agent, project)
    chat.say("Where to?")
    chat.ask("Book the way to Osaka.")
    chat.refuse_command("./book bus", "Not that one.")
    assert listing(acm)[chat.id]["last"] == "Book the way to Osaka."


def test_a_briefing_shows_a_refusals_words_under_the_request_that_led_to_it(acm, project):
    chat = scene("claude", project)
    chat.refuse_command("./book", WORDS)
    progress = acm("resume", chat.id).partition("## The last request, and how far it got")[2]
    assert f"> {ASK}" in progress
    assert "**user** #3 (in a dialog)\n> Never book" in progress


@pytest.mark.parametrize("agent", ["claude", "copilot", "opencode"])
def test_words_that_refuse_a_sub_agents_command_are_the_users(acm, project, agent):
    chat = scene(agent, project)
    helper = chat.send_off("Book the cheapest way.")
    helper.refuse_command("./book bus", WORDS)
    chat.hear_back(helper, "Nothing is booked.")
    assert typed(acm.json("resume", chat.id)) == [ASK, WORDS]


def test_the_note_that_claude_adds_to_a_refusal_is_not_the_users(acm, project):
    chat = scene("claude-older", project)
    chat.refuse_command(
        "./book bus", f"{WORDS}\n\nNote: The user's next message may hold a correction."
    )
    assert typed(acm.json("resume", chat.id)) == [ASK, WORDS]


def test_claudes_stock_words_for_a_dismissed_question_are_not_the_users(acm, project):
    chat = scene("claude-older", project)
    questions = {"questions": [{"question": "Which city?"}]}
    chat.refuse("AskUserQuestion", questions, "The user wants to clarify these questions.")
    assert events(acm, chat.id) == [ASKED, "assistant: Which city?"]


def test_a_command_that_claudes_rules_denied_is_no_failure_and_no_refusal_by_the_user(acm, project):
    chat = scene("claude", project)
    denial = "Permission to use Bash has been denied."
    chat.play(chat.chat.tool("Bash", {"command": "make test"}, denial, None, failed=True))
    check_chat(
        acm, chat.id, "unfinished", [ASKED, f"attempt: make test\ndid not go through: {denial}"]
    )


def test_words_typed_while_allowing_a_tool_are_the_users(acm, project):
    chat = scene("claude", project)
    call, result = chat.chat.run({"run": "./book ferry"})
    result["message"]["content"].append({"type": "text", "text": WORDS})
    chat.add(call, result)
    assert events(acm, chat.id) == [ASKED, "command: ./book ferry", f"user: {WORDS}"]


def test_a_refusal_in_a_very_long_row_is_still_read(acm, project):
    chat = scene("claude", project)
    words = "Use this timetable: " + "06:14 07:20 " * 700 + "and no other."
    chat.refuse_edit("bus.md", words)
    assert events(acm, chat.id) == [ASKED, "attempt: edit bus.md\nrefused", f"user: {words}"]
