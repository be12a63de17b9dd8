"""Only a rewind abandons turns.

Claude Code's other rows can name an earlier parent too, and lose nothing by it.
"""

import pytest

from support.reading import check_chat, events, hits
from support.scenes import ASKED, scene

# Newer Codex starts a file instead.
REWIND = ["claude", "codex-legacy", "copilot", "gemini", "opencode"]
SIDE_ROWS = {
    "retry": {"type": "system", "subtype": "api_error", "level": "error", "retryAttempt": 1},
    "hook progress": {
        "type": "progress",
        "data": {"type": "hook_progress", "hookEvent": "PostToolUse"},
    },
    "shell progress": {"type": "progress", "data": {"type": "bash_progress", "output": "50%"}},
    "hook summary": {"type": "system", "subtype": "stop_hook_summary", "hookCount": 1},
    "hook result": {
        "type": "attachment",
        "attachment": {"type": "hook_success", "hookEvent": "Stop"},
    },
    "duration": {"type": "system", "subtype": "turn_duration", "durationMs": 900},
}
FIRST_TURN = [ASKED, "edit: a.md", "edit: b.md", "assistant: Arranged."]


@pytest.fixture
def claude(project):
    return scene("claude", project)


def finish_first_turn(chat):
    chat.edit("a.md")
    chat.edit("b.md")
    chat.say("Arranged.")


# What abandons nothing


@pytest.mark.parametrize("kind", SIDE_ROWS)
def test_a_late_row_that_points_at_the_turns_start_abandons_nothing(acm, claude, kind):
    start = claude.chat.leaf
    finish_first_turn(claude)
    claude.add(claude.chat.record(SIDE_ROWS[kind]) | {"parentUuid": start})
    claude.ask("Thanks.")
    check_chat(acm, claude.id, "unfinished", [*FIRST_TURN, "user: Thanks."])


@pytest.mark.parametrize("kind", SIDE_ROWS)
def test_a_late_row_that_points_into_an_earlier_turn_abandons_nothing(acm, claude, kind):
    start = claude.chat.leaf
    claude.say("Where to?")
    claude.ask("Kyoto.")
    claude.edit("kyoto.md")
    claude.add(claude.chat.record(SIDE_ROWS[kind]) | {"parentUuid": start})
    claude.say("Arranged.")
    claude.ask("Thanks.")
    second_turn = ["user: Kyoto.", "edit: kyoto.md", "assistant: Arranged."]
    assert events(acm, claude.id) == [ASKED, "assistant: Where to?", *second_turn, "user: Thanks."]


def test_a_result_that_is_written_before_its_call_counts(acm, claude):
    call, result = claude.chat.edit({"edit": "early.md"})
    claude.add(result, call)
    finish_first_turn(claude)
    check_chat(acm, claude.id, "done", [ASKED, "edit: early.md", *FIRST_TURN[1:]])


def test_a_result_that_comes_a_turn_late_abandons_nothing(acm, claude):
    call, result = claude.chat.edit({"edit": "slow.md"})
    claude.chat.leaf = call["uuid"]
    claude.add(call)
    claude.ask("Add a hotel.")
    claude.edit("hotel.md")
    claude.add(result)
    claude.chat.leaf = result["uuid"]
    claude.say("Added.")
    expected = [ASKED, "edit: slow.md", "user: Add a hotel.", "edit: hotel.md", "assistant: Added."]
    check_chat(acm, claude.id, "done", expected)


def test_lines_that_are_written_again_are_read_once_and_abandon_nothing(acm, claude):
    finish_first_turn(claude)
    first_turn = claude.chat.path.read_bytes()
    claude.ask("Add a hotel.")
    claude.say("Added.")
    with claude.chat.path.open("ab") as file:
        file.write(first_turn)
    both_turns = [*FIRST_TURN, "user: Add a hotel.", "assistant: Added."]
    check_chat(acm, claude.id, "done", both_turns)
    claude.ask("Thanks.")
    check_chat(acm, claude.id, "unfinished", [*both_turns, "user: Thanks."])


def test_a_prompt_whose_parent_is_not_in_the_file_abandons_nothing(acm, claude):
    finish_first_turn(claude)
    claude.rewind("a row that was never written")
    claude.ask("Thanks.")
    assert events(acm, claude.id) == [*FIRST_TURN, "user: Thanks."]


def test_a_compaction_abandons_nothing_though_it_has_no_parent(acm, claude):
    finish_first_turn(claude)
    claude.add(
        claude.chat.record({"type": "system", "subtype": "compact_boundary"}) | {"parentUuid": None}
    )
    claude.inject(
        "This session is being continued.\nSummary:\nThe trip is arranged.", isCompactSummary=True
    )
    claude.ask("Thanks.")
    assert events(acm, claude.id) == [
        *FIRST_TURN,
        "summary: The trip is arranged.",
        "user: Thanks.",
    ]


# What does


@pytest.mark.parametrize("agent", REWIND)
def test_a_rewind_takes_its_turns_out_of_the_chat_and_search_marks_them(acm, project, agent):
    chat = scene(agent, project)
    finish_first_turn(chat)
    mark = chat.mark()
    chat.ask("Go to Porto.")
    chat.edit("porto.md")
    chat.say("Porto it is.")
    chat.ask("Stay in Porto for a week.")
    assert len(hits(acm, "Porto")) == 4
    chat.rewind(mark)
    chat.ask("Go to Faro.")
    check_chat(acm, chat.id, "unfinished", [*FIRST_TURN, "user: Go to Faro."])
    assert [hit["abandoned"] for hit in acm.json("search", "Porto")["hits"]] == [True] * 4


@pytest.mark.parametrize("agent", ["codex-legacy", "copilot"])
def test_a_rewind_takes_back_what_the_turns_sub_agent_did(acm, project, agent):
    chat = scene(agent, project)
    finish_first_turn(chat)
    mark = chat.mark()
    chat.ask("Go to Porto.")
    helper = chat.send_off("Find a hotel in Porto.")
    helper.edit("porto.md")
    chat.hear_back(helper, "Found one.")
    chat.rewind(mark)
    chat.ask("Go to Faro.")
    assert acm.json("resume", chat.id)["files"] == ["a.md", "b.md"]


def test_a_rewind_takes_back_the_turns_refusals_queued_words_and_plan(acm, claude):
    finish_first_turn(claude)
    mark = claude.mark()
    claude.ask("Go to Porto.")
    claude.refuse_command("./book bus", "Take the train.")
    claude.queue("enqueue", "A window seat, please.")
    claude.queue("remove")
    claude.propose("1. Book the train", approved=True)
    claude.rewind(mark)
    claude.ask("Go to Faro.")
    check_chat(acm, claude.id, "unfinished", [*FIRST_TURN, "user: Go to Faro."])


@pytest.mark.parametrize("kind", SIDE_ROWS)
def test_a_rewind_to_a_turn_that_ended_on_a_side_row_keeps_that_turn(acm, claude, kind):
    finish_first_turn(claude)
    claude.add(claude.chat.record(SIDE_ROWS[kind]))
    mark = claude.mark()
    claude.ask("Go to Porto.")
    claude.edit("porto.md")
    claude.rewind(mark)
    claude.ask("Go to Faro.")
    assert events(acm, claude.id) == [*FIRST_TURN, "user: Go to Faro."]


def test_a_rewind_holds_when_a_notice_comes_before_the_next_prompt(acm, claude):
    finish_first_turn(claude)
    mark = claude.mark()
    claude.ask("Go to Porto.")
    claude.edit("porto.md")
    claude.rewind(mark)
    claude.inject(
        "<local-command-caveat>Do not respond to these messages.</local-command-caveat>",
        isMeta=True,
    )
    claude.ask("Go to Faro.")
    assert events(acm, claude.id) == [*FIRST_TURN, "user: Go to Faro."]


def test_going_back_to_an_abandoned_turn_restores_it(acm, claude):
    finish_first_turn(claude)
    fork = claude.mark()
    claude.ask("Go to Porto.")
    claude.say("Porto it is.")
    porto = claude.mark()
    claude.rewind(fork)
    claude.ask("Go to Faro.")
    claude.rewind(porto)
    claude.ask("Thanks.")
    assert events(acm, claude.id) == [
        *FIRST_TURN,
        "user: Go to Porto.",
        "assistant: Porto it is.",
        "user: Thanks.",
    ]
