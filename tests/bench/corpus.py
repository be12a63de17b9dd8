"""Build the speed corpus.

It has 1,000 chats of 20 turns over 20 projects, half Claude and half Codex, and one of 100 MB.
Most of their bytes are files that were shown to the model. Their messages often speak of tokens,
sessions and hooks, which sets redaction to work as real ones do.
"""

import itertools
import random
import re
import sqlite3
import time
from contextlib import closing

from support.chats import ClaudeChat, CodexChat
from support.repos import make_repo
from support.sandbox import throwaway_home

DAY = 86400
COMMON = "test file error function value change request build"
RARE = "zeppelin"
SUBJECTS = """
token session webhook cache parser queue retry schema router worker handler client invoice ledger
upload metric locale tenant refund export buffer cursor report coupon index
"""
SYLLABLES = [consonant + vowel for consonant in "bcdfghklmnprstv" for vowel in "aeiou"]


class Writer:
    """Seeded text whose words follow Zipf's law, as in real chats."""

    def __init__(self):
        self.dice = random.Random(7)
        made = [
            "".join(self.dice.choices(SYLLABLES, k=self.dice.randint(2, 4))) for _ in range(20_000)
        ]
        self.words = [*"the to and a of in is it".split(), *COMMON.split(), *made]  # noqa: SIM905
        self.weights = list(
            itertools.accumulate(1 / rank for rank in range(1, len(self.words) + 1))
        )

    def text(self, count):
        return " ".join(self.dice.choices(self.words, cum_weights=self.weights, k=count))


class Scriptwriter:
    """Seeded turns, in each of which an agent looks at a file and sometimes edits one."""

    def __init__(self):
        self.dice = random.Random(7)
        self.subjects = SUBJECTS.split()
        self.names = [*self.subjects, *map("_".join, itertools.product(self.subjects, repeat=2))]
        lines = (self.filled(f"{number}\tdef @(@): return @.@({number})") for number in range(900))
        self.listing = "\n".join(lines)

    def filled(self, form):
        """Return a text with a name in the place of each @."""
        return re.sub("@", lambda _: self.dice.choice(self.names), form)

    def sentence(self):
        return self.filled("mend the @ @ so that the @ agrees with the @ output")

    def turn(self, output_chars):
        actions = [{"run": self.filled("cat src/@.py"), "output": self.listing[:output_chars]}]
        if self.dice.random() < 0.3:
            actions.append({"edit": f"src/{self.dice.choice(self.subjects[:12])}.py"})
        rare = f" It is for the {RARE}." if self.dice.random() < 0.005 else ""
        return {
            "user": f"Please {self.sentence()}, then {self.sentence()}.{rare}",
            "assistant": ". ".join(self.sentence() for _ in range(5)),
            "actions": actions,
        }


def build(root, scale):
    """Return the projects, every chat, and the large one, which is in the last project."""
    writer = Scriptwriter()
    projects = [root / f"project{number:03}" for number in range(20 * scale)]
    for project in projects:
        make_repo(project)
    chats = []
    for number in range(1000 * scale):
        form = (ClaudeChat, CodexChat)[number // len(projects) % 2]
        start = time.time() - 40 * DAY + number * 3000 / scale
        turns = (writer.turn(2000) for _ in range(20))
        chats.append(form(projects[number % len(projects)], turns, at=start))
    large = ClaudeChat(projects[-1], [], at=time.time() - DAY / 2)
    while large.path.stat().st_size < 100_000_000 * scale:
        large.add(writer.turn(24_000) for _ in range(50))  # Claude Code writes an output twice
    return projects, [*chats, large], large


def long_turn(project):
    """Return a chat of 37 MB that is one turn, with a step every two seconds until now."""
    chat = ClaudeChat(project, [{"user": "Port the service."}], "unfinished", at=time.time() - DAY)
    script = "print(1)\n" * 60
    for number in range(-6000, 0):
        chat.clock = time.time() + 2 * number
        action = {"run": f"python - <<END\n{script}END", "output": "line of output\n" * 140}
        chat.append(chat.run(action))
    return chat


def write_codex_index(chats):
    """Write what a recent Codex keeps beside its transcripts, which spares opening them."""
    with closing(sqlite3.connect(f"{throwaway_home()}/.codex/state_5.sqlite")) as db, db:
        db.execute("CREATE TABLE threads (id TEXT PRIMARY KEY, rollout_path TEXT, cwd TEXT)")
        db.executemany(
            "INSERT INTO threads VALUES (?, ?, ?)",
            [(c.id, str(c.path), str(c.folder)) for c in chats if isinstance(c, CodexChat)],
        )
