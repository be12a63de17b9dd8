"""Whatever a chat holds, its handoff fills the room without going over, and misquotes nothing."""

import random

import pytest

from support.chats import FORMS
from support.handoffs import BUDGET, GOAL, LAST, resumed, said

ALPHABETS = {
    "latin": "abcdefghiklmnoprstuvy",
    "cyrillic": "абвгдежзиклмнопрстуя",
    "chinese": "船票舱位港口时间价格退款乘客路线",
    "escaped": 'abcdeéøñ😀"\\',
}


class Writer:
    """Makes up turns, with messages and output of very different lengths."""

    def __init__(self, seed, alphabet):
        self.rng = random.Random(seed)
        self.alphabet = alphabet

    def word(self):
        return "".join(self.rng.choices(self.alphabet, k=self.rng.randint(2, 8)))

    def sentence(self):
        return " ".join(self.word() for _ in range(self.rng.randint(12, 20))) + self.rng.choice(
            [". ", ".\n", "? "]
        )

    def text(self):
        return "".join(
            self.sentence() for _ in range(self.rng.choice([1, 1, 2, 5, 20, 90]))
        ).strip()

    def action(self):
        kind = self.rng.choice(["say", "edit", "run", "plan"])
        if kind == "say":
            return {"say": self.text()}
        if kind == "edit":
            return {"edit": f"src/{self.word()}.py"}
        if kind == "run":
            code = self.rng.choice([0, 0, 1])
            return {"run": f"make test {self.word()}", "output": self.text(), "exit": code}
        return {"plan": [[self.sentence(), "pending"] for _ in range(self.rng.randint(1, 12))]}

    def turn(self):
        actions = [self.action() for _ in range(self.rng.choice([0, 2, 10]))]
        return {"user": self.text(), "actions": actions, "assistant": self.text()}


@pytest.mark.parametrize("alphabet", ALPHABETS)
@pytest.mark.parametrize("seed", range(3))
def test_the_room_is_used_and_never_exceeded(project, connect, alphabet, seed):
    writer = Writer(f"{alphabet} {seed}", ALPHABETS[alphabet])
    turns = [{"user": GOAL}, *(writer.turn() for _ in range(20)), writer.turn() | {"user": LAST}]
    chat = list(FORMS.values())[seed % 3](project, turns, ["done", "limit"][seed % 2])
    server = connect("gemini")
    handoff = resumed(server, chat)
    assert handoff["omitted"]
    assert BUDGET * 0.95 < len(server.text.encode()) <= BUDGET
    assert (said(handoff)[0], said(handoff)[-1]) == (GOAL, LAST)
    written = "\0".join(turn["user"] for turn in turns)
    quoted = [part.strip() for text in said(handoff) for part in text.split("[…]")]
    assert [part for part in quoted if part not in written] == []


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_one_huge_message_fills_the_room(project, connect, role):
    writer = Writer(role, ALPHABETS["latin"])
    turn = {"user": GOAL, role: "".join(writer.sentence() for _ in range(600))}
    server = connect("gemini")
    resumed(server, FORMS["claude"](project, [turn, {"user": LAST}], "limit"))
    assert len(server.text.encode()) > BUDGET * 0.95
