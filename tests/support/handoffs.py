"""Chats that are too long for one handoff, and ways to look into the handoff that they get."""

import random

from .chats import ClaudeChat

BUDGET = 16_000  # bytes
GOAL = "Build the booking service for the ferry company."
RULE = "Never touch the migrations folder, it belongs to the Oslo team."
LAST = "Now wire the refund endpoint into the router and run its tests."
VERBS = ["Rename", "Inline", "Reformat", "Move", "Document", "Simplify", "Split", "Extract"]
THINGS = [
    "helper",
    "loop",
    "import",
    "constant",
    "fixture",
    "handler",
    "comment",
    "branch",
    "parser",
    "wrapper",
]
PARTS = [
    "cabin",
    "berth",
    "fare",
    "ticket",
    "deck",
    "harbour",
    "crossing",
    "timetable",
    "voucher",
    "manifest",
]
DEEDS = ["reads", "checks", "stores", "sorts", "prints", "counts", "loads", "merges"]
# A long chat's chores: before the planted turns, after each of them, and then at the end.
FIRST_CHORES = 200
CHORES_BETWEEN = 60
LAST_CHORES = 100


def chores(count, seed=0):
    """Yield turns whose requests are carried out on the spot."""
    rng = random.Random(seed)
    for _ in range(count):
        thing = rng.choice(THINGS)
        neighbour = rng.choice(THINGS)
        module = rng.choice(THINGS)
        what = f"the {thing} next to the {neighbour} in the {module} module"
        verb = rng.choice(VERBS)
        asked = f"{verb} {what}, it is a little hard to follow as it is written at the moment."
        yield {"user": asked, "assistant": f"Done: {verb.lower()} {what}."}


def long_chat(*planted, folder):
    """Return a chat far too long to fit, with the planted turns spread through its middle."""
    turns = [{"user": GOAL}, *chores(FIRST_CHORES)]
    for seed, turn in enumerate(planted, 1):
        turns += [turn, *chores(CHORES_BETWEEN, seed)]
    turns += [*chores(LAST_CHORES, seed=99), {"user": LAST}]
    return ClaudeChat(folder, turns, "limit")


def sentence(rng):
    """Return an ordinary statement about the work, which is seldom the same twice."""
    owner, first, second, third = rng.sample(PARTS, k=4)
    thing = rng.choice(THINGS)
    deed = rng.choice(DEEDS)
    return f"The {owner} {thing} {deed} the {first} before the {second} and the {third}."


def prose(length, seed=0):
    """Return a paragraph of at least `length` characters."""
    rng = random.Random(seed)
    text = sentence(rng)
    while len(text) < length:
        text += " " + sentence(rng)
    return text


def reported_chores(count, seed=0):
    """Yield chores that each end in a report of their own. Thirty of them fill a handoff."""
    for number, turn in enumerate(chores(count, seed)):
        yield turn | {"assistant": prose(length=500, seed=f"report {seed} {number}")}


def busy_work(steps, seed=0):
    """Yield the actions of a long turn: a remark, a look at a file and an edit, over and over."""
    for number in range(steps):
        yield {"say": prose(length=150, seed=f"remark {seed} {number}")}
        yield {"run": f"cat src/part{number}.py", "output": "pass"}
        yield {"edit": f"src/part{number}.py"}


def resumed(client, chat, **arguments):
    """Return a chat's handoff, which must have fitted in one result without being cut."""
    handoff = client.call("resume", chat=chat.id, **arguments)
    assert len(client.text.encode()) <= BUDGET
    assert "cut" not in handoff
    return handoff


def said(handoff, role="user"):
    """Return the texts of one role's messages."""
    return [message["text"] for message in handoff["messages"] if message["role"] == role]


def all_said(handoff):
    """Return the text of all the messages, whoever wrote them."""
    return "\n".join(message["text"] for message in handoff["messages"])


def done(handoff):
    """Return the actions, without their positions."""
    actions = [dict(action) for action in handoff.get("actions", ())]
    for action in actions:
        action.pop("n", None)
    return actions
