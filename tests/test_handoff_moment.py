"""The moment of the cut: what a handoff says the last turn was asked, did and saw."""

import pytest

from support.chats import FORMS, ClaudeChat, CodexChat
from support.handoffs import GOAL, LAST, busy_work, done, prose, reported_chores, resumed, said

PULL_REQUEST = "https://example.com/ferry/booking/pull/41"
OPEN_IT = {"run": "gh pr create --fill", "output": PULL_REQUEST}


@pytest.fixture
def after_a_long_chat(project, connect):
    """Gives the handoff of a chat that is far too long to fit, and ends with these turns."""

    def handoff(*turns, ending="limit", form=ClaudeChat):
        chat = form(project, [{"user": GOAL}, *reported_chores(60), *turns], ending)
        return resumed(connect("gemini"), chat)

    return handoff


def commands(handoff):
    return [action["command"] for action in done(handoff) if "command" in action]


# What was done


@pytest.mark.parametrize("form", FORMS)
def test_what_was_announced_is_followed_by_the_command_that_did_it(after_a_long_chat, form):
    turn = {"user": LAST, "actions": [{"say": "Let me create the PR."}, OPEN_IT]}
    handoff = after_a_long_chat(turn, form=FORMS[form])
    assert handoff["messages"][-1]["text"] == "Let me create the PR."
    assert done(handoff) == [{"command": "gh pr create --fill", "exit": 0, "output": PULL_REQUEST}]
    assert handoff["actions"][-1]["n"] > handoff["messages"][-1]["n"]


@pytest.mark.parametrize("form", FORMS)
def test_a_failure_that_a_pipe_hides_follows_the_claim_that_all_passed(after_a_long_chat, form):
    actions = [
        {"run": "pytest 2>&1 | tail -3", "output": "20 passed in 1.2s"},
        {"say": "All 20 tests passed."},
        {"edit": "src/refund.py"},
        {
            "run": "pytest 2>&1 | tail -3",
            "output": "FAILED test_refund.py::test_rounding\n1 failed, 19 passed",
        },
    ]
    handoff = after_a_long_chat({"user": LAST, "actions": actions}, form=FORMS[form])
    assert handoff["messages"][-1]["text"] == "All 20 tests passed."
    assert (
        handoff["actions"][-1]["output"]
        == "FAILED test_refund.py::test_rounding\n1 failed, 19 passed"
    )
    assert handoff["actions"][-1]["n"] > handoff["messages"][-1]["n"]


@pytest.mark.parametrize("code", [0, 1])
def test_long_output_is_cut_to_its_last_lines_and_says_so(after_a_long_chat, code):
    lines = [f"test_cabin_{number} ok" for number in range(400)] + ["400 passed, 2 failed"]
    turn = {
        "user": LAST,
        "actions": [{"run": "make test", "output": "\n".join(lines), "exit": code}],
    }
    (action,) = done(after_a_long_chat(turn))
    mark, tail = action["output"].split(" ", 1)
    assert mark == "[…]"
    assert tail.split("\n") == lines[-len(tail.split("\n")) :]
    assert action["exit"] == code


def test_the_open_turns_commands_and_edits_come_in_order(after_a_long_chat):
    actions = [
        {"edit": "src/refund.py"},
        {"run": "make lint", "output": "clean"},
        {"edit": "src/router.py"},
    ]
    assert done(after_a_long_chat({"user": LAST, "actions": actions})) == [
        {"edit": "src/refund.py"},
        {"command": "make lint", "exit": 0, "output": "clean"},
        {"edit": "src/router.py"},
    ]


def test_an_edit_that_did_not_go_through_is_not_shown_as_made(after_a_long_chat):
    handoff = after_a_long_chat(
        {"user": LAST, "actions": [{"edit": "src/router.py", "failed": True}]}
    )
    (action,) = done(handoff)
    assert action["tried"] == "edit src/router.py"
    assert "String to replace not found" in action["outcome"]
    assert "files" not in handoff


def test_a_failed_edit_is_not_shown_once_it_has_been_made(after_a_long_chat):
    actions = [{"edit": "src/router.py", "failed": True}, {"edit": "src/router.py"}]
    assert done(after_a_long_chat({"user": LAST, "actions": actions})) == [
        {"edit": "src/router.py"}
    ]


def test_a_command_that_was_cut_off_is_shown_as_having_no_result(project, connect):
    chat = ClaudeChat(project, [{"user": LAST}], "unfinished")
    started, _ = chat.run({"run": "make deploy"})
    chat.append([started])
    (action,) = done(resumed(connect("gemini"), chat))
    assert action["tried"] == "make deploy"
    assert "no result" in action["outcome"]


def test_a_long_turn_is_kept_from_its_end(after_a_long_chat):
    handoff = after_a_long_chat({"user": LAST, "actions": busy_work(150)})
    edits = [action["edit"] for action in done(handoff) if "edit" in action]
    assert edits[-3:] == ["src/part147.py", "src/part148.py", "src/part149.py"]
    assert "src/part0.py" not in edits
    assert handoff["messages"][-1]["text"] == list(busy_work(150))[-3]["say"]
    assert said(handoff)[-1] == LAST


def test_looking_at_files_does_not_push_out_the_last_run(after_a_long_chat):
    run = {"run": "make test | tail -1", "output": "3 failed"}
    looks = [
        {"run": f"sed -n 1,9p src/part{number}.py", "output": prose(400, number)}
        for number in range(40)
    ]
    handoff = after_a_long_chat({"user": LAST, "actions": [run, *looks]})
    assert done(handoff)[0] == {"command": "make test | tail -1", "exit": 0, "output": "3 failed"}


def test_a_command_that_was_run_again_shows_its_latest_output(after_a_long_chat):
    runs = [{"run": "make test | tail -1", "output": f"{count} failed"} for count in (9, 4, 1)]
    handoff = after_a_long_chat({"user": LAST, "actions": runs})
    assert [action["output"] for action in done(handoff)] == ["1 failed"]


@pytest.mark.parametrize("length", [600, 9000])
def test_a_long_command_keeps_both_its_ends(after_a_long_chat, length):
    command = f'git commit -m "{prose(length)}" && git push origin refunds'
    (shown,) = commands(after_a_long_chat({"user": LAST, "actions": [{"run": command}]}))
    assert shown.startswith("git commit -m")
    assert shown.endswith("&& git push origin refunds")
    assert "[…]" in shown


def test_a_request_that_got_no_reply_does_not_hide_the_work_before_it(after_a_long_chat):
    handoff = after_a_long_chat({"user": LAST, "actions": [OPEN_IT]}, {"user": "continue"})
    assert said(handoff)[-2:] == [LAST, "continue"]
    assert commands(handoff) == ["gh pr create --fill"]


def test_a_pull_request_from_an_earlier_turn_is_still_shown(after_a_long_chat):
    turns = [{"user": "Open it.", "actions": [OPEN_IT]}, *reported_chores(10, 1)]
    handoff = after_a_long_chat(*turns, {"user": LAST, "actions": busy_work(50)})
    assert done(handoff)[0] == {"command": "gh pr create --fill", "exit": 0, "output": PULL_REQUEST}


def test_an_actions_position_opens_it(project, connect):
    server = connect("gemini")
    chat = CodexChat(project, [{"user": LAST, "actions": [{"edit": "a.py"}, OPEN_IT]}], "limit")
    position = resumed(server, chat)["actions"][-1]["n"]
    (opened,) = server.call("read", id=f"{chat.id}#{position}-{position}")["messages"]
    assert opened["text"] == f"gh pr create --fill\n{PULL_REQUEST}"


# What was asked, and answered


@pytest.mark.parametrize(
    "reply",
    [
        "ok",
        "Go with the second of those, though leave out whatever touches the old timetable,"
        " and then tell me.",
        "Mach das bitte so, wie du es beschrieben hast.",
    ],
    ids=["brief", "wordy", "german"],
)
def test_the_last_request_comes_with_what_it_answers_however_it_is_worded(after_a_long_chat, reply):
    offer = f"{prose(700)} One way is a flat tariff. Another is a tariff by season. {prose(700, 1)}"
    turns = [
        {"user": "Think about the prices.", "assistant": offer},
        {"user": reply, "actions": busy_work(100)},
    ]
    texts = [message["text"] for message in after_a_long_chat(*turns)["messages"]]
    assert texts[texts.index(reply) - 1] == offer


@pytest.mark.parametrize("form", FORMS)
def test_at_a_turns_end_the_last_answer_is_whole(after_a_long_chat, form):
    answer = "\n\n".join(prose(500, seed) for seed in range(12))
    turn = {"user": LAST, "actions": busy_work(20), "assistant": answer}
    handoff = after_a_long_chat(turn, ending="done", form=FORMS[form])
    assert handoff["messages"][-1]["text"] == answer
    assert said(handoff)[-1] == LAST


def test_a_last_answer_that_cannot_fit_keeps_both_its_ends(after_a_long_chat):
    answer = f"Refunds work now. {prose(40_000)} Only the receipts are left to do."
    handoff = after_a_long_chat({"user": LAST, "assistant": answer}, ending="done")
    assert handoff["messages"][-1]["text"].startswith("Refunds work now.")
    assert handoff["messages"][-1]["text"].endswith("Only the receipts are left to do.")
    assert (said(handoff)[0], said(handoff)[-1]) == (GOAL, LAST)
