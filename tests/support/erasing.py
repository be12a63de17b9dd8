"""Random forgets, excludes and corrections, among indexing, backups and restores.

`play` checks what is left.
"""

import json
import random

from .chats import CodexChat
from .faults import holding
from .repos import make_repo

PROJECTS = 4
FACTS = 5


def told_at_start(acm):
    """Return what the start hook tells a new Claude Code chat."""
    payload = {"session_id": "new", "cwd": str(acm.cwd), "source": "startup"}
    return acm("hook", "start", "--harness", "claude", stdin=json.dumps(payload))


class Fact:
    """A word that the user said in a chat of its own, and that a note repeats."""

    def __init__(self, acm, connect, number):
        self.acm = acm
        self.word = f"quokka{number}x"
        said = f"Remember that the word for gate{number} is {self.word}"
        chat = CodexChat(acm.cwd, [{"user": said, "assistant": "Saving that."}])
        self.server = connect("codex", chat.id, cwd=acm.cwd)
        note = self.server.call("note_add", text=f"gate{number}: {self.word}", tier="long")
        self.note = note["id"]
        # A second note from the same chat, so it cites the same words.
        self.neighbour = self.server.call("note_add", text=f"Lamp{number} is lit")["id"]
        self.is_erased = False
        self.named = set()  # the places in which acm has said that the word may remain

    def erase(self, *command):
        """Run a command that erases, and return the places where acm says the word remains."""
        places = self.acm.json(*command).get("still_in", [])
        self.named.update(places)
        self.is_erased = True
        return places

    def correct(self):
        """Supersede the note with one that lacks the word."""
        self.server.call("note_add", text="That gate is open", supersedes=self.note)

    def forget(self):
        """Forget the note, and then the chat if acm names it."""
        if f"the chat {self.server.chat}" in self.erase("forget", self.note, "--yes"):
            self.erase("forget", self.server.chat, "--yes")

    def exclude(self):
        """Forget the note, and add its project to those that are excluded."""
        self.erase("forget", self.note, "--yes")
        (setting,) = self.acm.json("config", "exclude")["settings"]
        excluded = [folder for folder in setting["value"].split(", ") if folder]
        self.erase("config", "exclude", self.acm.cwd, *excluded)

    def forget_chat_first(self):
        """Forget the chat, at which acm must name the note, and then the note."""
        assert f"the note {self.note}" in self.erase("forget", self.server.chat, "--yes")
        self.forget()

    def assert_gone(self, state):
        """Assert that no agent is told the word.

        Once it is erased, only files that acm has named may hold it.
        """
        told = [
            told_at_start(self.acm),
            self.acm("context", "--json"),
            self.server.call("context", full=True),
        ]
        if self.is_erased:
            told += [self.acm(command, "--json") for command in ("chats", "log", "notes")]
            told += [
                self.server.call("read", id=self.neighbour),
                self.acm("search", self.word, "--all", "--json"),
            ]
            assert {str(state / path) for path in holding(state, self.word)} <= self.named
        assert self.word not in str(told)


def play(acm, connect, state, folder, seed):
    """Make some facts in a few projects, undo each in a random way, and restore a backup."""
    rng = random.Random(seed)
    projects = [acm.using(cwd=make_repo(folder / f"project{number}")) for number in range(PROJECTS)]
    facts = [Fact(rng.choice(projects), connect, number) for number in range(FACTS)]
    excluded = set()
    for fact in facts:
        acm(*rng.choice([["index", "--all"], ["backup"], ["status"]]))
        moves = [fact.correct, fact.forget, fact.exclude]
        if fact.acm.cwd not in excluded:
            moves.append(fact.forget_chat_first)
        move = rng.choice(moves)
        print(move.__name__, fact.word)
        move()
        if move == fact.exclude:
            excluded.add(fact.acm.cwd)
        fact.assert_gone(state)
    if backups := sorted(state.glob("backups/*")):
        acm("restore", rng.choice(backups))
    acm("index", "--all")
    for fact in facts:
        if fact.is_erased:
            fact.assert_gone(state)
