"""What acm makes of a chat, and small chats of the agents that support.chats does not write."""

import contextlib
import itertools
import json
import sqlite3
import time

from .chats import FORMS, MILLISECONDS, iso, new_id, random_hex
from .repos import write
from .samples import SAMPLES, cursor_slug
from .sandbox import throwaway_home

CURSOR_DONE = {"type": "turn_ended", "status": "success"}
ROW_NUMBERS = itertools.count(1)
GEMINI_NAME_DIGITS = 8  # of a chat's id, in the name of its file
ROW_PREFIX_LENGTH = 3  # of a table's name, in the ids of OpenCode's rows


def listing(acm, *args):
    """Return {chat id: its entry in `chats`}, in order. Nothing may have been unreadable."""
    result = acm.json("chats", *args)
    assert "problems" not in result, result["problems"]
    found = {chat["chat"]: chat for chat in result.get("chats", ())}
    assert len(found) == len(result.get("chats", ())), "a chat is listed twice"
    return found


def limits_first(chats):
    """Return the ids in the order in which `chats` lists them.

    The argument is {chat id: (its ending, ...)}, newest first.
    """
    return sorted(chats, key=lambda chat: chats[chat][0] != "limit")


def as_line(acm, message):
    """Return a message as "role: text", or as "role (author teammate): text".

    The project's folder is left out of paths.
    """
    keys = ("author", "to", "proposal")
    marks = "".join(f" ({key} {message[key]})" for key in keys if key in message)
    return f"{message['role']}{marks}: {message['text']}".replace(f"{acm.cwd}/", "")


def events(acm, chat):
    """Return a short chat's events, each as a line."""
    result = acm.json("read", chat)
    assert not result.keys() & {"next", "problems"}, result
    messages = result["messages"]
    assert [message["n"] for message in messages] == list(range(1, len(messages) + 1))
    return [as_line(acm, message) for message in messages]


def hits(acm, query):
    """Return what a search finds in the chats, each hit as a line, in alphabetical order."""
    result = acm.json("search", query, "--in", "chats")
    assert not result.keys() & {"indexing", "problems"}, result
    return sorted(as_line(acm, hit) for hit in result.get("hits", ()))


def typed(handoff):
    """Return all that a handoff gives as the user's words."""
    return [message["text"] for message in handoff["messages"] if message["role"] == "user"]


def ending(acm, chat):
    """Return how a chat ended, on which `chats` and `resume` must agree."""
    ended = acm.json("resume", chat)["ended"]
    assert listing(acm)[chat]["ended"] == ended
    return ended


def check_chat(acm, chat, ended, expected, old_plan=None):
    """Assert that a chat has the expected events, and return its handoff.

    The handoff must have all that was said, the edited files and the last plan. `old_plan` is the
    message that stands for a plan which the chat has left behind.
    """
    found = events(acm, chat)
    assert found == expected, found
    kinds = [event.split(" ")[0].rstrip(":") for event in expected]
    edits = {event.removeprefix("edit: ") for event in expected if event.startswith("edit: ")}
    plans = [event for event in expected if event.startswith("plan: ")]
    speech = ("user", "assistant", "summary")
    said = [event for event, kind in zip(expected, kinds) if kind in speech]
    handoff = acm.json("resume", chat)
    given = [as_line(acm, message) for message in handoff["messages"]]
    steps = []
    if old_plan:
        assert old_plan in given, given
        given.remove(old_plan)
    elif plans:
        steps = plans[-1].removeprefix("plan: ").split("\n")
    assert given == said, given
    assert sorted(handoff.get("files", ())) == sorted(edits), handoff
    plan = [{"text": step[len("[x] ") :], "done": step[1] == "x"} for step in steps]
    assert handoff.get("plan", []) == plan, handoff
    assert handoff["ended"] == ended, handoff
    assert "failed" not in handoff, handoff
    return handoff


def jsonl(records):
    """Return records as the bytes of JSON lines. Half an emoji is an escape, as agents write it."""
    lines = [json.dumps(record, ensure_ascii=False, separators=(",", ":")) for record in records]
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")


def move(source, target):
    """Move a file, making the folders on the way, and return its new path."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return source.rename(target)


@contextlib.contextmanager
def database(path):
    """Yield a connection, then commit and close it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        yield db


def gemini_chat(folder, *records, chat=None, slug="trip", started=None):
    """Write a chat and return its id.

    A record with a `type` gets an id and the time, unless it has its own.
    """
    chat = chat or new_id()
    top = throwaway_home() / ".gemini/tmp" / slug
    write(top / ".project_root", str(folder))
    lines = []
    for record in records:
        if "type" in record:
            record = {"id": new_id(), "timestamp": iso(time.time()), **record}
        lines.append(record)
    head = {"sessionId": chat, "startTime": iso(started or time.time()), "kind": "main"}
    name = f"session-2026-01-05T09-00-{chat[:GEMINI_NAME_DIGITS]}.jsonl"
    write(top / "chats" / name, jsonl([head, *lines]))
    return chat


def copilot_chat(folder, *records, chat=None):
    """Write a chat from (type, data) or (type, data, more keys), and return its id."""
    chat = chat or new_id()
    first_keys = dict(*records[0][2:]) if records else {}
    began = {"id": chat, "timestamp": first_keys.get("timestamp", iso(time.time()))}
    start = ("session.start", {"sessionId": chat, "context": {"cwd": str(folder)}}, began)
    lines = []
    for kind, data, *more in (start, *records):
        line = {"type": kind, "data": data, "id": new_id(), "timestamp": iso(time.time())}
        lines.append(line | dict(*more))
    write(throwaway_home() / f".copilot/session-state/{chat}/events.jsonl", jsonl(lines))
    return chat


def cursor_user(text):
    """Return the record of a prompt."""
    content = [{"type": "text", "text": f"<user_query>\n{text}\n</user_query>"}]
    return {"role": "user", "message": {"content": content}}


def cursor_reply(text, *calls):
    """Return the record of a reply. Each call is (tool, input)."""
    uses = [{"type": "tool_use", "name": name, "input": given} for name, given in calls]
    return {"role": "assistant", "message": {"content": [{"type": "text", "text": text}, *uses]}}


def cursor_chat(folder, *records, chat=None, slug=None):
    """Write a transcript and return its id."""
    chat = chat or new_id()
    top = throwaway_home() / ".cursor/projects" / (slug or cursor_slug(folder))
    write(top / f"agent-transcripts/{chat}/{chat}.jsonl", jsonl(records))
    return chat


def opencode_tables(version):
    """Yield the statements that make the tables of OpenCode 1.x or 2.x, where they are missing."""
    dump = SAMPLES / {1: "opencode/opencode.sql", 2: "opencode/v2/opencode.sql"}[version]
    for line in dump.read_bytes().split(b"\n"):
        if line.startswith(b"CREATE TABLE"):
            yield line.decode().replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS")


def milliseconds(at):
    """Return epoch seconds, or else the present, in whole milliseconds."""
    seconds = at or time.time()
    return int(seconds * MILLISECONDS)


class OpenCodeStore:
    """A database with the samples' tables, of 1.x or 2.x or both, to add chats to."""

    def __init__(self, *versions):
        self.path = throwaway_home() / ".local/share/opencode/opencode.db"
        with database(self.path) as db:
            db.execute("PRAGMA journal_mode = WAL")
            for version in versions or [1]:
                for statement in opencode_tables(version):
                    db.execute(statement)

    def insert(self, table, at, **row):
        """Add a row that is dated `at`, and return its id. A dict is stored as JSON."""
        stamp = milliseconds(at)
        row = {
            "id": f"{table[:ROW_PREFIX_LENGTH]}_{next(ROW_NUMBERS):06}",
            "time_created": stamp,
            "time_updated": stamp,
            **row,
        }
        values = [json.dumps(value) if isinstance(value, dict) else value for value in row.values()]
        columns = ", ".join(row)
        marks = ", ".join("?" * len(row))
        with database(self.path) as db:
            db.execute(f"INSERT INTO {table} ({columns}) VALUES ({marks})", values)
        return row["id"]

    def session(self, folder, table="session", at=None, **columns):
        """Add a chat and return its id."""
        usual = {
            "project_id": "p",
            "slug": "s",
            "directory": str(folder),
            "title": "Trip",
            "version": "1",
        }
        return self.insert(table, at, **usual | columns)

    def message(self, session, role, *parts, at=None, **data):
        """Add a message of 1.x and return its id. A part may be given as its text."""
        data = {"role": role, "time": {"created": milliseconds(at)}, **data}
        message = self.insert("message", at, session_id=session, data=data)
        for part in parts:
            if isinstance(part, str):
                part = {"type": "text", "text": part}
            self.insert("part", at, session_id=session, message_id=message, data=part)
        return message

    def row(self, session, kind, at=None, **data):
        """Add a message of 2.x and return its id."""
        data = {"time": {"created": milliseconds(at)}, **data}
        row = {"session_id": session, "type": kind, "seq": next(ROW_NUMBERS), "data": data}
        return self.insert("session_message", at, **row)


def opencode_tool(tool, given, status="completed", **state):
    """Return the part of a 1.x message that holds a tool's call."""
    return {
        "type": "tool",
        "tool": tool,
        "callID": new_id(),
        "state": {"status": status, "input": given, **state},
    }


def simple_chat(agent, folder, asked, answer="Done."):
    """Write one finished turn in any of the six agents, and return the chat's id."""
    if agent in FORMS:
        return FORMS[agent](folder, [{"user": asked, "assistant": answer}]).id
    if agent == "gemini":
        prompt = {"type": "user", "content": [{"text": asked}]}
        reply = {"type": "gemini", "content": answer}
        return gemini_chat(folder, prompt, reply, slug=random_hex(digits=8))
    if agent == "copilot":
        prompt = ("user.message", {"content": asked})
        reply = ("assistant.message", {"content": answer})
        return copilot_chat(folder, prompt, reply)
    if agent == "cursor":
        reply = cursor_reply(answer, ("Read", {"path": f"{folder}/a.md"}))
        return cursor_chat(folder, cursor_user(asked), reply, CURSOR_DONE)
    store = OpenCodeStore()
    chat = store.session(folder)
    store.message(chat, "user", asked)
    store.message(chat, "assistant", answer, finish="stop")
    return chat
