"""The pure functions inside acm.py that property tests and benchmarks call.

Names inside acm.py are no interface, so this is the only module that knows any.
"""

import functools
import importlib.util
from pathlib import Path

from .cli import ACM
from .warm import compiled

# For a test that runs acm's functions in a process of their own, where `acm` holds its names.
PROCESSES = """\
processes = acm["Process"].living
ancestors = acm["Process"].ancestors
end_processes = acm["Process"].end_all
orphans_with = acm["Process"].orphans_with
"""


class Refused(Exception):
    """acm would leave a settings file alone."""


def source_without_proc():
    """Return acm.py as it acts on macOS: it finds no /proc, and adopts no orphans."""
    source = ACM.read_text(encoding="utf-8")
    replacements = {
        '"/proc/self/stat"': '"/no/proc"',
        "  ThisProcess.adopt_orphans()": "  pass",
    }
    for old, new in replacements.items():
        assert old in source, old
        source = source.replace(old, new)
    return source


@functools.cache
def acm():
    """Return acm.py as a module. No bytecode is written beside it."""
    spec = importlib.util.spec_from_file_location("acm", ACM)
    module = importlib.util.module_from_spec(spec)
    exec(compiled(ACM), vars(module))
    return module


def launcher_for(script):
    """Return the text of a launcher that starts a file."""
    return acm().Launcher.text_for(str(script))


def with_migration(script):
    """Return the source of a later release, whose memory has one more migration."""
    mark = "\nclass Database:"
    source = ACM.read_text(encoding="utf-8")
    return source.replace(mark, f"\nMEMORY_MIGRATIONS += ({script!r},){mark}")


def tables_with_a_policy():
    """Return the tables of which acm.py says what erasing, importing and restoring do to them."""
    return {table.name for table in acm().TABLES}


def redact(text):
    return acm().redact(text)


def request_line(text):
    """Return a prompt as a list of chats shows it."""
    return acm().headline(redact(text), acm().Transcript.REQUEST_ROOM)


def memory_schema():
    """Return the script that makes the tables of memory.sqlite3."""
    return "".join(acm().MEMORY_MIGRATIONS)


def text_functions():
    """Return, by name, the functions that may be given any text at all."""
    return {
        "redact": redact,
        "words": acm().split_words,
        "printable": acm().printable,
        "sentences": lambda text: list(acm().Sentence.all_in(text)),
        "CONTEXT.md": read_entries,
        "command": lambda text: stored(acm().Event.command(text, 0, 1, text)),
    }


# CONTEXT.md


def entry(note_id, text, agent, at, section, files):
    """Return an entry, which has these fields and `markdown()`."""
    return acm().Entry(note_id, text, agent, at, section, [], files=files)


def read_entries(text):
    return acm().ContextParser(0).entries(text)


# Settings files


def with_settings(name, content, keys, lists):
    """Return a file's bytes with values set at `keys`, and our items in `lists`. None removes."""
    settings = [acm().Setting(name, "key", *pair) for pair in keys.items()]
    settings += [acm().Setting(name, "items", *pair) for pair in lists.items()]
    try:
        return acm().SettingsFile(name).edited(content, settings)
    except acm().CannotEdit as error:
        raise Refused from error


# Transcripts and workers' output


def stored(event):
    """Return the bytes of an event as it would be passed on."""
    return acm().to_json(acm().redact_event(event)).encode()


def read_transcript(agent, lines, form):
    """Return what a reader makes of some lines: an object with `events` and `ended`."""
    chat = acm().Chat(agent, "id", "/trip", 0, "", form=form)
    parser = acm().AGENTS[agent].reader.line_parser(chat)
    return acm().Transcript.of(parser.read(lines))


def follow_worker(agent, lines):
    """Return the events in a run's lines, read as both streams, and what else they show."""
    output = acm().RunOutput()
    runner = acm().RUNNERS[agent]
    events = []
    for line in lines:
        events += runner.follow(acm().parse_object(line), output)
        events += runner.follow_stderr(line.decode(errors="replace"), output)
    return [event for event in events if isinstance(event, acm().Event)], output


# Reading on


class Follower:
    """Keeps up with the home's one chat, in an archive and as a running server does."""

    # Bookmarks come every few lines, where acm would have them megabytes apart.
    MARGIN = 700
    LONGEST_STRETCH = 2500
    SEALED_BYTES = 300

    def __init__(self, state, monkeypatch):
        self.chats = acm().Chats(acm().Store(str(state)), acm().ChatScope(), [])
        self.read_on = 0  # how often a read began at a bookmark, and did not have to start again
        monkeypatch.setattr(acm().Reading, "MARGIN", self.MARGIN)
        monkeypatch.setattr(acm().Reading, "LONGEST_STRETCH", self.LONGEST_STRETCH)
        monkeypatch.setattr(acm().Reading, "SEALED_BYTES", self.SEALED_BYTES)
        monkeypatch.setattr(acm().Tail, "kept", {})
        # The last request is then looked for in all lines, and only `WORK` can make it differ.
        monkeypatch.setattr(acm().Reader, "SHORT_TURN", acm().NEVER)

    @staticmethod
    def gist(transcript):
        """Return a transcript's events, redacted and without their times, and how it ended."""
        events = map(acm().redact_event, transcript.events)
        return [event._replace(at=0) for event in events], transcript.ended or "unfinished"

    def path(self):
        (chat,) = self.chats.find()
        return Path(chat.path)

    def readings(self):
        """Return pairs that must be equal, by name: what was read on, and what is read afresh."""
        (chat,) = self.chats.find()
        reader = chat.reader
        whole = reader.read(chat)
        alone = reader.read(chat._replace(helpers=()))
        start = self.chats.archive.bookmark_of(chat)
        if start and start.offset:
            *_, last = reader.stretches(chat, start)
            if last.start.offset:
                self.read_on += 1
        self.chats.index(chat)
        assert self.chats.problems == []
        copy = self.chats.archive.copy_of(chat)
        summary = acm().ChatSummary.of(chat, whole, whole)
        return {
            "archive": (self.gist(self.chats.archive.transcript(copy)), self.gist(whole)),
            "row": (
                (copy.first, copy.updated, copy.length, copy.stamp),
                (summary.first, summary.updated, len(whole.events), chat.stamp),
            ),
            "stretches": (self.gist(self.chats.read(chat)), self.gist(whole)),
            "server": (self.gist(reader.tail(chat)), self.gist(alone)),
            "last request": (reader.last_request(chat), alone.last_request()),
        }

    def overtaken(self):
        """Return the archive's events before and after a slower reader brings its first stretch."""
        (chat,) = self.chats.find()
        first = next(chat.reader.stretches(chat))
        self.chats.index(chat)
        before = self.chats.archive.events(self.chats.archive.copy_of(chat))
        self.chats.keep(chat, first)
        return before, self.chats.archive.events(self.chats.archive.copy_of(chat))

    def close(self):
        self.chats.store.close()
