"""Growth: the time for a large input, against the time for a quarter of it.

Growth near 4 is linear, and less where the start of the process counts.
A quadratic step would show 16.
"""

from support.chats import ClaudeChat
from support.repos import write

from .meters import timed
from .place import workplace
from .prose import Writer

SIZE_RATIO = 4  # of the large input to the small one
PASTED_MEGABYTES = 30
MEGABYTE = 1_000_000
CORRECTION_COUNTS = (1000, 4000)

CHARS_PER_LOG_LINE = 80  # a little less than the truth, so that there are lines enough
SESSION_STEP = 7919  # a prime, which gives each line of the log a different session
WORDS_PER_USER_NAME = 2


def make_log(size):
    """Return a server's log of so many characters."""
    writer = Writer()
    lines = []
    for number in range(size // CHARS_PER_LOG_LINE):
        second = number % 60
        session = number * SESSION_STEP
        user = writer.text(WORDS_PER_USER_NAME)
        lines.append(
            f"2026-01-01T10:00:{second:02} INFO token refreshed for session {session:08x}"
            f' user="{user}" status=200\n'
        )
    return "".join(lines)[:size]


def note_id(number):
    return f"n_{number:012}"


def make_entry(number, supersedes=None):
    """Return a note as CONTEXT.md has it. `supersedes` is the id of one that it corrects."""
    fields = f"ctx: 2026-01-01T10:00:00Z | agent: codex | id: {note_id(number)}"
    if supersedes:
        fields += f" | supersedes: {supersedes}"
    return f"<!-- {fields} -->\nThe port is {number}\n\n"


def make_forked_notes(count):
    """Return a CONTEXT.md with one note, and so many that each correct it."""
    entries = [make_entry(0)]
    for number in range(1, count + 1):
        entries.append(make_entry(number, supersedes=note_id(0)))
    return "".join(entries)


def time_pasted_log(size):
    """Return the seconds, by command, to read a chat where the user pasted a log of this size."""
    turns = [{"user": "Why does it fail?"}, {"user": make_log(size)}, {"user": "Go on"}]
    with workplace() as acm:
        chat = ClaudeChat(acm.cwd, turns)
        acm("status")
        return {
            "index": timed(acm, "index"),
            "chats": timed(acm, "chats"),
            "resume": timed(acm, "resume", chat.id),
            "search": timed(acm, "search", "refreshed"),
        }


def time_forked_notes(count):
    """Return the seconds, by command, to read a CONTEXT.md in which so many notes correct one."""
    with workplace() as acm:
        acm("status")
        write(acm.cwd / ".context/CONTEXT.md", make_forked_notes(count))
        times = {
            "context": timed(acm, "context"),
            "notes": timed(acm, "notes"),
            "search": timed(acm, "search", "port"),
            "read": timed(acm, "read", note_id(1)),
        }
        assert acm.json("notes")["notes"][0]["conflict"]
        return times


def report(label, time_commands, size):
    """Print how much longer each command takes at this size than at the small one."""
    small = time_commands(size // SIZE_RATIO)
    large = time_commands(size)
    growths = [f"{command} {large[command] / small[command]:.1f}" for command in large]
    print(f"{label:28} growth: {', '.join(growths)}", flush=True)


def main(_options):
    pasted_size = PASTED_MEGABYTES * MEGABYTE
    report(f"a pasted message of {PASTED_MEGABYTES} MB", time_pasted_log, pasted_size)
    for count in CORRECTION_COUNTS:
        report(f"{count:,} forked corrections", time_forked_notes, count)
