"""Growth: the time for a large input, against the time for a quarter of it.

Growth near 4 is linear, and less where the start of the process counts.
A quadratic step would show 16.
"""

from support.chats import ClaudeChat
from support.repos import write

from . import corpus
from .place import workplace
from .speed import timed

LOG_LINE = (
    '2026-01-01T10:00:{0:02} INFO token refreshed for session {1:08x} user="{2}" status=200\n'
)
ENTRY = "<!-- ctx: 2026-01-01T10:00:00Z | agent: codex | id: n_{0:012}{1} -->\nThe port is {0}\n\n"


def pasted(size):
    """Time the commands that read a chat in which the user pasted a log of this size."""
    writer = corpus.Writer()
    lines = (LOG_LINE.format(n % 60, n * 7919, writer.text(2)) for n in range(size // 80))
    log = "".join(lines)[:size]
    with workplace() as acm:
        chat = ClaudeChat(
            acm.cwd, [{"user": "Why does it fail?"}, {"user": log}, {"user": "Go on"}]
        )
        acm("status")
        commands = [("index",), ("chats",), ("resume", chat.id), ("search", "refreshed")]
        return {command[0]: timed(acm, *command) for command in commands}


def forked(count):
    """Time the commands that read a CONTEXT.md in which so many notes correct one."""
    corrections = (ENTRY.format(n, f" | supersedes: n_{0:012}") for n in range(1, count + 1))
    with workplace() as acm:
        acm("status")
        write(acm.cwd / ".context/CONTEXT.md", ENTRY.format(0, "") + "".join(corrections))
        commands = [("context",), ("notes",), ("search", "port"), ("read", f"n_{1:012}")]
        times = {command[0]: timed(acm, *command) for command in commands}
        assert acm.json("notes")["notes"][0]["conflict"]
        return times


def main(_):
    trials = {
        "a pasted message of 30 MB": (pasted, 30_000_000),
        "1,000 forked corrections": (forked, 1000),
    }
    trials["4,000 forked corrections"] = (forked, 4000)
    for label, (trial, size) in trials.items():
        small = trial(size // 4)
        growth = (f"{name} {seconds / small[name]:.1f}" for name, seconds in trial(size).items())
        print(f"{label:28} growth: {', '.join(growth)}", flush=True)
