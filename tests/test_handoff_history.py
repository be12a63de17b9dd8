"""Who gets the room when a chat is too long: the goal, the plan, the user, obstacles and reports."""

import pytest

from support.chats import ClaudeChat, CodexChat
from support.handoffs import GOAL, LAST, RULE, all_said, busy_work, chores, prose, reported_chores, resumed, said


@pytest.fixture
def handoff_of(project, connect):
    """Gives the handoff of a chat with these turns, which a limit has stopped."""
    return lambda *turns, form=ClaudeChat: resumed(connect("gemini"), form(project, turns, "limit"))


def plan_of(steps):
    return "\n".join(f"{step}. {prose(150, step)}" for step in range(1, steps + 1))


def plans(handoff):
    return [(message["proposal"], message["text"]) for message in handoff["messages"] if "proposal" in message]


# The goal and the plan


def test_the_goal_and_the_approved_plan_outlast_a_long_chat(handoff_of):
    planning = {"user": "Think it through first.", "actions": [{"propose": plan_of(8)}]}
    handoff = handoff_of({"user": GOAL}, *reported_chores(20), planning, *reported_chores(100, 1), {"user": LAST})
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
    handoff = handoff_of(first, *reported_chores(20), second, *reported_chores(100, 1), {"user": LAST})
    assert plans(handoff)[-1] == ("approved", plan_of(8))


@pytest.mark.parametrize("opening", ["Implement the following plan:\n\n", "Here is what I want done.\n\n"])
def test_a_chat_that_is_one_long_plan_and_its_execution_keeps_the_plan(handoff_of, opening):
    handoff = handoff_of({"user": opening + plan_of(35), "actions": busy_work(80)})
    assert plan_of(35) in all_said(handoff)


# The user's words


def test_the_users_short_messages_come_before_the_agents_older_reports(handoff_of):
    turns = [turn | {"assistant": prose(1400, turn["user"])} for turn in chores(25)]
    handoff = handoff_of(*turns)
    assert {turn["user"] for turn in turns} - set(said(handoff)) == set()
    assert handoff["omitted"]


def test_an_old_paste_gets_little_room_and_comes_with_the_reply_that_dealt_with_it(handoff_of):
    trace = "\n".join(f'  File "fares/table{number}.py", line {number}, in lookup' for number in range(200))
    paste = f"The nightly import must never crash like this on the Bergen fares.\n{trace}\nKeyError: 'NOK'"
    reply = "Mended: the table had no row for kroner."
    turns = [*reported_chores(20), {"user": paste, "assistant": reply}, *reported_chores(20, 1)]
    texts = [message["text"] for message in handoff_of({"user": GOAL}, *turns, {"user": LAST})["messages"]]
    (kept,) = [text for text in texts if text.startswith("The nightly import")]
    assert len(kept) < len(paste) / 10
    assert texts[texts.index(kept) + 1] == reply


def test_a_paste_in_the_last_request_leaves_room_for_the_rest(handoff_of):
    log = "\n".join(f"12:00:{number % 60:02} INFO worker {number} polled the queue" for number in range(220))
    request = f"The queue stalls.\n{log}\nFind out why."
    handoff = handoff_of({"user": GOAL}, {"user": RULE}, *reported_chores(40), {"user": request})
    assert said(handoff)[:2] == [GOAL, RULE]
    assert said(handoff)[-1].startswith("The queue stalls.")
    assert said(handoff)[-1].endswith("Find out why.")
    assert len(said(handoff)[-1]) < len(request) / 2


# The agent's words


def test_what_was_said_after_a_failed_command_is_kept_from_deep_in_a_turn(handoff_of):
    workaround = "The registry is reached through the mirror on port 4873, so I will point the installer there."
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


def test_the_last_summary_is_kept(project, connect):
    summary = "So far the fares are imported, and the cabins are priced by season. Receipts have not been begun."
    chat = ClaudeChat(project, [{"user": GOAL}, *reported_chores(40)])
    chat.append([chat.user(summary, isCompactSummary=True)])
    chat.add([*reported_chores(3, 1), {"user": LAST}], "limit")
    assert said(resumed(connect("gemini"), chat), "summary") == [summary]


def test_crumbs_get_no_room(handoff_of):
    crumbs = ["Still active.", "Checking again.", "One moment.", "Done."]
    waiting = [step for crumb in crumbs for step in ({"say": crumb}, {"run": "sleep 30"})]
    turns = [turn | {"actions": waiting} for turn in reported_chores(40)]
    handoff = handoff_of(*turns, {"user": LAST, "actions": busy_work(10)})
    assert set(said(handoff, "assistant")) & set(crumbs) == set()
