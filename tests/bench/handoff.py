"""Handoff: planted facts kept in 16,000 bytes.

A fact is kept when its text is in the result word for word. The baseline keeps the user's and the
agent's messages from the head and the tail of the chat, in as many bytes.
"""

import json
import random

from support.chats import ClaudeChat, CodexChat

from .place import DATA, server, workplace

SETS = ("handoff_first", "handoff_dev", "handoff_languages")
SECRET = "ghp_" + "Zq8LmT3vXc91" * 3


def turns_of(case, filler):
    """Give planted and filler turns tool actions and pasted logs.

    Both get them at the same rates, so that neither stands out.
    """
    dice = random.Random(case["id"])
    planted = {int(number): turn for number, turn in case["planted"].items()}
    own = case.get("filler", [])
    pool = own + dice.sample(filler, min(len(filler), case["turns"] - len(planted) - len(own)))
    dice.shuffle(pool)
    answer = None
    for number in range(1, case["turns"] + 1):
        turn = dict(planted.get(number) or answer or pool.pop())
        answer = turn.pop("then", None)
        turn["user"] = turn["user"].replace("{SECRET}", SECRET)
        if 1 < number < case["turns"] - 10:
            if "actions" not in turn and dice.random() < 0.7:
                look = {"run": "git diff --stat", "output": "1 file changed"}
                turn["actions"] = [dice.choice([look, {"edit": f"src/part{number % 25}.txt"}])]
            if len(turn["user"]) > 40 and dice.random() < 0.1:
                line = "\n12:{:02}:07 WARN worker-{} slow reply after {} ms"
                turn["user"] += "".join(
                    line.format(i, dice.randrange(99), dice.randrange(9999)) for i in range(40)
                )
        yield {key: value for key, value in turn.items() if value is not None}


def cases_in(name):
    """A set's cases, each with its turns."""
    data = json.loads((DATA / f"{name}.json").read_text(encoding="utf-8"))
    return [(case, list(turns_of(case, data["filler"]))) for case in data["cases"]]


def strings(value):
    if isinstance(value, (dict, list)):
        return "\n".join(map(strings, value.values() if isinstance(value, dict) else value))
    return str(value)


def head_and_tail(turns):
    said = "\n".join(
        turn.get(role, "") for turn in turns for role in ("user", "assistant")
    ).encode()
    return (said[:8000] + b"\n" + said[-8000:]).decode(errors="ignore")


def score(case, text):
    """Facts kept, decisions without their reversal, and secrets."""
    kept = sum(fact["text"] in text for fact in case["keep"])
    return (
        kept,
        sum(first in text and second not in text for first, second in case["reversed"]),
        SECRET in text,
    )


def main(_):
    for name in SETS:
        cases = cases_in(name)
        texts = {"head and tail": [head_and_tail(turns) for _, turns in cases]}
        with workplace() as acm, server(acm) as client:
            for label, form in (("acm, Claude form", ClaudeChat), ("acm, Codex form", CodexChat)):
                chats = [form(acm.cwd, turns, case["ends"]) for case, turns in cases]
                texts[label] = [strings(client.call("resume", chat=chat.id)) for chat in chats]
        for label, results in texts.items():
            scores = [score(case, text) for (case, _), text in zip(cases, results)]
            kept, unreversed, secrets = map(sum, zip(*scores))
            facts = sum(len(case["keep"]) for case, _ in cases)
            print(
                f"{name:17} {label:17} {kept:2}/{facts} facts,"
                f" {unreversed} without reversal, {secrets} secrets"
            )
