"""Build the speed corpus.

It has 1,000 chats of 20 turns over 20 projects, half Claude and half Codex, and one of 100 MB.
"""

import itertools
import random
import sqlite3
import time
from contextlib import closing

from support.chats import ClaudeChat, CodexChat
from support.repos import make_repo
from support.sandbox import throwaway_home

COMMON = "test file error function value change request build"
RARE = "zeppelin"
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
        self.lines = [f"src/{self.text(1)}.py:{number}: {self.text(8)}" for number in range(2000)]

    def text(self, count):
        return " ".join(self.dice.choices(self.words, cum_weights=self.weights, k=count))

    def turn(self, output_lines):
        output = "\n".join(self.dice.choices(self.lines, k=output_lines))
        run = {
            "run": f"pytest -k {self.text(1)}",
            "output": output,
            "exit": int(self.dice.random() < 0.1),
        }
        actions = [run] + [{"edit": f"src/{self.text(1)}.py"}] * (self.dice.random() < 0.3)
        user = f"{self.text(12)}. {self.text(10)}" + f" {RARE}" * (self.dice.random() < 0.005)
        return {"user": user, "assistant": f"{self.text(20)}. {self.text(20)}.", "actions": actions}


def build(root, scale):
    """Gives the projects, every chat, and the large one, which is in the last project."""
    writer, projects = Writer(), [root / f"project{number:03}" for number in range(20 * scale)]
    for project in projects:
        make_repo(project)
    chats = []
    for number in range(1000 * scale):
        form = (ClaudeChat, CodexChat)[number // len(projects) % 2]
        start = time.time() - writer.dice.uniform(1, 90 * 24) * 3600
        chats.append(
            form(projects[number % len(projects)], (writer.turn(7) for _ in range(20)), at=start)
        )
    large = ClaudeChat(projects[-1], [], at=time.time() - 3 * 86400)
    while large.path.stat().st_size < 100_000_000 * scale:
        large.add(writer.turn(330) for _ in range(50))
    write_codex_index(chat for chat in chats if isinstance(chat, CodexChat))
    return projects, [*chats, large], large


def write_codex_index(chats):
    """Codex keeps this beside its transcripts."""
    with closing(sqlite3.connect(f"{throwaway_home()}/.codex/state_5.sqlite")) as db, db:
        db.execute("CREATE TABLE threads (id TEXT PRIMARY KEY, rollout_path TEXT, cwd TEXT)")
        db.executemany(
            "INSERT INTO threads VALUES (?, ?, ?)",
            [(c.id, str(c.path), str(c.folder)) for c in chats],
        )
