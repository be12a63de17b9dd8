"""Who gets the room in a chat that is too long: goal, plan, user, obstacles and reports."""

import pytest

from support.chats import ClaudeChat, CodexChat
from support.handoffs import (
    GOAL,
    LAST,
    RULE,
    all_said,
    busy_work,
    chores,
    prose,
    reported_chores,
    resumed,
    said,
)


@pytest.fixture
def handoff_of(project, connect):
    """Gives the handoff of a chat with these turns, which a limit has stopped."""
    return lambda *turns, form=ClaudeChat: resumed(connect("gemini"), form(project, turns, "limit"))


def plan_of(steps):
    return "\n".join(f"{step}. {prose(150, step)}" for step in range(1, steps + 1))


def plans(handoff):
    return [
        (message["proposal"], message["text"])
        for message in handoff["messages"]
        if "proposal" in message
    ]


# The goal and the plan


def test_the_goal_and_the_approved_plan_outlast_a_long_chat(handoff_of):
    planning = {"user": "Think it through first.", "actions": [{"propose": plan_of(8)}]}
    handoff = handoff_of(
        {"user": GOAL}, *reported_chores(20), planning, *reported_chores(100, 1), {"user": LAST}
    )
    assert said(handoff)[0] == GOAL
    assert plans(handoff) == [("approved", plan_of(8))]


def test_implement_the_plan_comes_with_the_plan(handoff_of):
    planning = {"user": GOAL, "actions": [{"propose": plan_of(8)}]}
    building = {"user": "Implement the plan.", "actions": busy_work(150)}
    handoff = handoff_of(planning, building, form=CodexChat)
    assert said(handoff) == [GOAL, "Implement the plan."]
    assert [text for _, text in plans(handoff)] == [plan_of(8)]


def test_of_two_approved_plans_the_later_is_whole(handoff_of):
    first = {"user": GOAL, "actions": [{"propose": prose(1500, "first")}]}
    second = {"user": "Think again.", "actions": [{"propose": plan_of(8)}]}
    handoff = handoff_of(
        first, *reported_chores(20), second, *reported_chores(100, 1), {"user": LAST}
    )
    assert plans(handoff)[-1] == ("approved", plan_of(8))


@pytest.mark.parametrize(
    "opening", ["Implement the following plan:\n\n", "Here is what I want done.\n\n"]
)
def test_a_chat_that_is_one_long_plan_and_its_execution_keeps_the_plan(handoff_of, opening):
    handoff = handoff_of({"user": opening + plan_of(35), "actions": busy_work(80)})
    assert plan_of(35) in all_said(handoff)


def test_a_long_approved_plan_is_whole_while_it_is_being_carried_out(handoff_of):
    handoff = handoff_of({"user": GOAL, "actions": [{"propose": plan_of(35)}, *busy_work(150)]})
    assert plans(handoff) == [("approved", plan_of(35))]


def test_a_plan_that_opens_a_chat_is_still_whole_after_continue(handoff_of):
    opening = {"user": plan_of(35), "actions": busy_work(80)}
    handoff = handoff_of(opening, {"user": "continue", "actions": busy_work(80, 1)})
    assert said(handoff) == [plan_of(35), "continue"]


def test_a_plan_that_awaits_its_verdict_is_whole(project, connect):
    planning = {"user": "Think it through first.", "actions": [{"propose": plan_of(35)}]}
    chat = CodexChat(project, [{"user": GOAL}, *reported_chores(60), planning], "unfinished")
    assert plans(resumed(connect("gemini"), chat)) == [("offered", plan_of(35))]


def test_the_task_that_opens_a_teammates_chat_is_whole(project, connect):
    chat = ClaudeChat(project, [])
    chat.append(
        [chat.user(f'<teammate-message teammate_id="lead">\n{plan_of(35)}\n</teammate-message>')]
    )
    chat.append(chat.actions({"actions": busy_work(150)}))
    assert said(resumed(connect("gemini"), chat), "summary") == [plan_of(35)]


# The user's words


@pytest.mark.parametrize("count", [25, 45])
def test_the_users_short_messages_come_before_the_agents_older_reports(handoff_of, count):
    turns = [turn | {"assistant": prose(1400, turn["user"])} for turn in chores(count)]
    handoff = handoff_of(*turns)
    assert {turn["user"] for turn in turns} - set(said(handoff)) == set()
    assert handoff["omitted"]


def test_a_numbered_reply_comes_with_the_questions_that_it_answers(handoff_of):
    questions = (
        f"1. Shall children pay half? {prose(250)}\n2. Which port is the default? {prose(250, 1)}"
    )
    exchange = [
        {"user": "Ask me what you need.", "assistant": questions},
        {"user": "1. yes 2. Bergen"},
    ]
    handoff = handoff_of(
        {"user": GOAL}, *reported_chores(10), *exchange, *reported_chores(30, 1), {"user": LAST}
    )
    texts = [message["text"] for message in handoff["messages"]]
    assert texts[texts.index("1. yes 2. Bergen") - 1] == questions


def test_an_old_paste_gets_little_room_and_comes_with_the_reply_that_dealt_with_it(handoff_of):
    trace = "\n".join(
        f'  File "fares/table{number}.py", line {number}, in lookup' for number in range(200)
    )
    paste = (
        "The nightly import must never crash like this on the Bergen fares.\n"
        f"{trace}\nKeyError: 'NOK'"
    )
    reply = "Mended: the table had no row for kroner."
    turns = [*reported_chores(20), {"user": paste, "assistant": reply}, *reported_chores(20, 1)]
    texts = [
        message["text"]
        for message in handoff_of({"user": GOAL}, *turns, {"user": LAST})["messages"]
    ]
    (kept,) = [text for text in texts if text.startswith("The nightly import")]
    assert len(kept) < len(paste) / 10
    assert texts[texts.index(kept) + 1] == reply


def test_a_paste_in_the_last_request_leaves_room_for_the_rest(handoff_of):
    log = "\n".join(
        f"12:00:{number % 60:02} INFO worker {number} polled the queue" for number in range(220)
    )
    request = f"The queue stalls.\n{log}\nFind out why."
    handoff = handoff_of({"user": GOAL}, {"user": RULE}, *reported_chores(40), {"user": request})
    assert said(handoff)[:2] == [GOAL, RULE]
    assert said(handoff)[-1].startswith("The queue stalls.")
    assert said(handoff)[-1].endswith("Find out why.")
    assert len(said(handoff)[-1]) < len(request) / 2


# The agent's words


def test_what_was_said_after_a_failed_command_is_kept_from_deep_in_a_turn(handoff_of):
    workaround = (
        "The registry is reached through the mirror on port 4873,"
        " so I will point the installer there."
    )
    obstacle = [{"run": "npm install", "output": "ETIMEDOUT", "exit": 1}, {"say": workaround}]
    handoff = handoff_of({"user": GOAL, "actions": [*busy_work(60), *obstacle, *busy_work(60, 1)]})
    assert workaround in said(handoff, "assistant")
    assert handoff["omitted"]


def test_the_reports_that_end_older_turns_come_before_running_commentary(handoff_of):
    reports = [prose(200, f"report {number}") for number in range(12)]
    turns = [
        turn | {"actions": busy_work(15, number), "assistant": reports[number]}
        for number, turn in enumerate(chores(12))
    ]
    handoff = handoff_of(*turns, {"user": LAST})
    assert [report for report in reports if report not in said(handoff, "assistant")] == []
    assert handoff["omitted"]


def test_recent_reports_come_before_old_ones(handoff_of):
    turns = list(reported_chores(100))
    kept = all_said(handoff_of(*turns, {"user": LAST}))
    assert turns[-3]["assistant"] in kept
    assert turns[3]["assistant"] not in kept


@pytest.mark.parametrize("turns_since", [3, 30])
def test_the_last_summary_is_kept(project, connect, turns_since):
    summary = (
        "So far the fares are imported, and the cabins are priced by season."
        " Receipts have not been begun."
    )
    chat = ClaudeChat(project, [{"user": GOAL}, *reported_chores(40)])
    chat.append([chat.user(summary, isCompactSummary=True)])
    chat.add([*reported_chores(turns_since, 1), {"user": LAST}], "limit")
    assert said(resumed(connect("gemini"), chat), "summary") == [summary]


def test_crumbs_get_no_room(handoff_of):
    crumbs = ["Still active.", "Checking again.", "One moment.", "Done."]
    waiting = [step for crumb in crumbs for step in ({"say": crumb}, {"run": "sleep 30"})]
    turns = [turn | {"actions": waiting} for turn in reported_chores(40)]
    handoff = handoff_of(*turns, {"user": LAST, "actions": busy_work(10)})
    assert set(said(handoff, "assistant")) & set(crumbs) == set()
