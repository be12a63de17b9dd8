"""Secrets are taken out of every kind of event, wherever it is shown or stored.

The secret here is made up.
"""

import json

import pytest

from support.faults import holding
from support.scenes import scene

RANDOM = "k7Qw2Zr9Lm4Xv8Tb3Nc6Hy1Pd5Fs0Gj2Ua7E"
TOLD = f"Landmark gh{'p'}_{RANDOM}"
SHOWN = "Landmark [redacted]"


def queued(chat):
    chat.queue("enqueue", TOLD)


def refusal(chat):
    chat.refuse_command("./book bus", TOLD)


def attempt(chat):
    chat.refuse_command(f"./book {TOLD}")


def reason_for_an_attempt(chat):
    chat.use("edit", {"filePath": "a.md"}, "error", error=TOLD)


def output(chat):
    chat.run("./book ferry", TOLD)


def proposal(chat):
    chat.propose(TOLD, approved=True)


def offer(chat):
    chat.offer(TOLD)


def goal(chat):
    chat.set_goal(TOLD)


def errand(chat):
    chat.send_off(TOLD)


def report(chat):
    chat.hear_back(chat.send_off("Find a hotel."), TOLD)


def teammate(chat):
    chat.inject(f'<teammate-message teammate_id="scout">\n{TOLD}\n</teammate-message>')


def preamble(chat):
    chat.ask(f"# Selected text\n{TOLD}\n\n## My request:\nUse it.")


def call(chat):
    chat.open_issue(TOLD, TOLD)


CASES = [
    *(
        ("claude", step)
        for step in (queued, refusal, attempt, output, proposal, errand, report, teammate, call)
    ),
    *(("codex", step) for step in (offer, goal, preamble, call)),
    ("codex-legacy", call),
    ("copilot", call),
    ("gemini", call),
    ("opencode", call),
    ("opencode", reason_for_an_attempt),
]


@pytest.mark.parametrize(("agent", "step"), CASES)
def test_a_secret_is_neither_shown_nor_stored(connect, project, state, agent, step):
    chat, server = scene(agent, project), connect()
    step(chat)
    replies = {
        "from the transcript": server.call("read", id=chat.id),
        "handoff": server.call("resume", chat=chat.id),
        "search": server.call("note_search", query="landmark | book | a.md"),
        "from the archive": server.call("read", id=chat.id),
    }
    assert [name for name, reply in replies.items() if SHOWN not in json.dumps(reply)] == []
    assert RANDOM not in json.dumps([replies, server.call("chats")])
    assert holding(state, SHOWN)
    assert not holding(state, RANDOM)


def test_a_secret_in_a_plan_that_opens_a_chat_is_not_listed(acm, project):
    scene("codex", project, ask=f"PLEASE IMPLEMENT THIS PLAN:\n{TOLD}")
    (entry,) = acm.json("chats")["chats"]
    assert entry["first"] == f"Implement this plan: {SHOWN}"
    assert RANDOM not in json.dumps(entry)


def test_a_secret_in_the_name_of_a_sender_is_neither_shown_nor_stored(acm, project, state):
    chat = scene("claude", project)
    chat.inject(f'<channel source="{TOLD}">\nThe ferry is late.\n</channel>')
    assert acm.json("resume", chat.id)["messages"][-1]["author"] == f"chat {SHOWN}"
    assert not holding(state, RANDOM)
