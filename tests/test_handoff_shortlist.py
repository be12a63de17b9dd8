"""The handoff of a very long chat is chosen from a shortlist, which keeps what still matters."""

import pytest

from support.chats import ClaudeChat
from support.handoffs import GOAL, LAST, RULE, all_said, busy_work, chores, resumed, said
from support.scenes import scene

DECISION = "Always store the fares in Cassandra, in the keyspace called tariffs."
REVERSAL = "Cassandra is out, so the tariffs keyspace moves to Postgres after the weekend."
PASSWORD = "Vk7dQx2mZp9Lw4Rt"


@pytest.fixture
def handoff(connect, project):
    """That of a chat with some 4,000 events after the turns that are planted in it."""
    work = [
        {"edit": "src/early.py"},
        {"run": "make lint-fares", "output": "ok"},
        {"run": "git push origin fares", "output": "pushed"},
    ]
    planted = [
        {"user": RULE, "assistant": "Understood.", "actions": work},
        {"user": DECISION, "assistant": "Understood."},
        {"user": f"Never print the password, which is {PASSWORD}.", "assistant": "Understood."},
        {"user": REVERSAL, "assistant": "Understood."},
    ]
    turns = [{"user": GOAL, "assistant": "On it."}, *chores(150)]
    for seed, turn in enumerate(planted, 1):
        turns += [turn, *chores(20, seed)]
    for turn in chores(1000, seed=99):
        turns.append(turn | {"actions": [{"run": "ls"}, {"edit": "src/late.py"}]})
    turns.append({"user": LAST, "assistant": "Wired."})
    chat = ClaudeChat(project, turns)
    return resumed(connect("codex"), chat) | {"turns": len(turns)}


def test_the_goal_the_rules_and_the_state_of_the_work_are_kept(handoff):
    assert {GOAL, RULE, DECISION, REVERSAL, LAST} <= set(said(handoff))
    assert "Never print the password, which is [redacted]." in said(handoff)
    assert handoff["files"] == ["src/early.py", "src/late.py"]
    assert handoff["commands"] == ["make lint-fares"]
    assert "git push origin fares" in [action.get("command") for action in handoff["actions"]]
    assert handoff["omitted"] == 2 * handoff["turns"] - len(handoff["messages"])


def test_a_thread_is_named_after_the_plan_that_its_long_chat_began_with(connect, project):
    claude = scene("claude", project, ask=None)
    claude.inject("Implement the following plan:\n\nMove the fares.", planContent="Move the fares.")
    claude.say("Starting.")
    for step in range(30):
        claude.chat.add([{"user": "Go on.", "actions": [{"propose": f"Step {step}."}]}])
    claude.chat.add(chores(1600))
    codex = connect("codex")
    resumed(codex, claude.chat)
    assert "Move the fares." in codex.call("context")["thread"]["name"]


def test_the_request_of_one_very_long_turn_is_kept_and_what_is_not_is_counted(connect, project):
    turns = [
        {"user": GOAL, "assistant": "On it."},
        {"user": LAST, "actions": list(busy_work(1500))},
    ]
    handoff = resumed(connect("codex"), ClaudeChat(project, turns, "limit"))
    assert said(handoff) == [GOAL, LAST]
    assert "[…]" not in all_said(handoff)
    assert handoff["omitted"] == 1503 - len(handoff["messages"])
    assert handoff["actions"][-1] == {"n": 4503, "edit": "src/part1499.py"}
