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

# `--scale` multiplies these three.
PROJECTS = 20
CHATS = 1000
LARGE_CHAT_BYTES = 100_000_000

FORMS = (ClaudeChat, CodexChat)
TURNS_PER_CHAT = 20
OUTPUT_CHARS = 2000  # of the command in each turn
FIRST_CHAT_AGE = 40 * DAY
SECONDS_BETWEEN_CHATS = 3000  # `--scale` divides this, so that the chats span the same days

LARGE_CHAT_OUTPUT_CHARS = 24_000  # Claude Code writes an output twice
LARGE_CHAT_TURNS_AT_ONCE = 50
LARGE_CHAT_AGE = DAY / 2

LONG_TURN_STEPS = 6000
SECONDS_PER_STEP = 2
STEP_SCRIPT = "print(1)\n" * 60
STEP_OUTPUT = "line of output\n" * 140
LONG_TURN_MEGABYTES = 37  # what those steps come to

RARE_WORD = "zeppelin"
SUBJECTS = """
token session webhook cache parser queue retry schema router worker handler client invoice ledger
upload metric locale tenant refund export buffer cursor report coupon index
"""


class Scriptwriter:
    """Writes seeded turns, in each of which an agent looks at a file and sometimes edits one."""

    SEED = 7
    LISTING_LINES = 900
    EDITED_FILES = 12
    ANSWER_SENTENCES = 5
    SHARE_WITH_EDIT = 0.3
    SHARE_WITH_RARE_WORD = 0.005

    def __init__(self):
        self.dice = random.Random(self.SEED)
        subjects = SUBJECTS.split()
        compounds = ["_".join(pair) for pair in itertools.product(subjects, repeat=2)]
        self.names = subjects + compounds
        self.edited_files = [f"src/{subject}.py" for subject in subjects[: self.EDITED_FILES]]
        self.listing = self.make_listing()

    def fill(self, form):
        """Return a text with a name in the place of each @."""
        return re.sub("@", lambda _: self.dice.choice(self.names), form)

    def make_listing(self):
        """Return a source file with numbered lines, as an agent is shown one."""
        lines = []
        for number in range(self.LISTING_LINES):
            lines.append(self.fill(f"{number}\tdef @(@): return @.@({number})"))
        return "\n".join(lines)

    def sentence(self):
        return self.fill("mend the @ @ so that the @ agrees with the @ output")

    def turn(self, output_chars):
        """Return a turn whose command prints so many characters of the listing."""
        actions = [{"run": self.fill("cat src/@.py"), "output": self.listing[:output_chars]}]
        if self.dice.random() < self.SHARE_WITH_EDIT:
            actions.append({"edit": self.dice.choice(self.edited_files)})
        has_rare_word = self.dice.random() < self.SHARE_WITH_RARE_WORD
        request = f"Please {self.sentence()}, then {self.sentence()}."
        if has_rare_word:
            request += f" It is for the {RARE_WORD}."
        answer = ". ".join(self.sentence() for _ in range(self.ANSWER_SENTENCES))
        return {"user": request, "assistant": answer, "actions": actions}

    def turns(self, count, output_chars):
        """Yield so many turns."""
        for _ in range(count):
            yield self.turn(output_chars)


def build(root, scale):
    """Return the projects, every chat, and the large one, which is in the last project."""
    writer = Scriptwriter()
    projects = [root / f"project{number:03}" for number in range(PROJECTS * scale)]
    for project in projects:
        make_repo(project)
    chats = write_usual_chats(writer, projects, scale)
    large_chat = write_large_chat(writer, projects[-1], scale)
    return projects, [*chats, large_chat], large_chat


def write_usual_chats(writer, projects, scale):
    """Deal chats out to the projects, a round of Claude's and then one of Codex's. Return them."""
    chats = []
    for number in range(CHATS * scale):
        round_number, project_number = divmod(number, len(projects))
        form = FORMS[round_number % len(FORMS)]
        start = time.time() - FIRST_CHAT_AGE + number * SECONDS_BETWEEN_CHATS / scale
        turns = writer.turns(TURNS_PER_CHAT, OUTPUT_CHARS)
        chats.append(form(projects[project_number], turns, at=start))
    return chats


def write_large_chat(writer, project, scale):
    """Return a Claude chat of at least LARGE_CHAT_BYTES times the scale."""
    chat = ClaudeChat(project, [], at=time.time() - LARGE_CHAT_AGE)
    while chat.path.stat().st_size < LARGE_CHAT_BYTES * scale:
        chat.add(writer.turns(LARGE_CHAT_TURNS_AT_ONCE, LARGE_CHAT_OUTPUT_CHARS))
    return chat


def write_long_turn(project):
    """Return a chat that is one unfinished turn, with steps at a steady pace until now."""
    chat = ClaudeChat(project, [{"user": "Port the service."}], "unfinished", at=time.time() - DAY)
    step = {"run": f"python - <<END\n{STEP_SCRIPT}END", "output": STEP_OUTPUT}
    for steps_left in range(LONG_TURN_STEPS, 0, -1):
        chat.clock = time.time() - steps_left * SECONDS_PER_STEP
        chat.append(chat.run(step))
    return chat


def write_codex_index(chats):
    """Write what a recent Codex keeps beside its transcripts, which spares opening them."""
    codex_chats = [chat for chat in chats if isinstance(chat, CodexChat)]
    rows = [(chat.id, str(chat.path), str(chat.folder)) for chat in codex_chats]
    with closing(sqlite3.connect(f"{throwaway_home()}/.codex/state_5.sqlite")) as db, db:
        db.execute("CREATE TABLE threads (id TEXT PRIMARY KEY, rollout_path TEXT, cwd TEXT)")
        db.executemany("INSERT INTO threads VALUES (?, ?, ?)", rows)
