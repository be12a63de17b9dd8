"""The floor of `chats`: a server that gives acm's list on the speed corpus, and does nothing else.

It takes acm's schema and its redaction, as no list may show a secret or an excluded chat. It finds
lines by their bytes, knows one form of each of two agents, and survives no damaged file. So it is
of no use on real chats.
"""

import json
import os
import re
import sys

from support import inner

LISTED = 20
LIMIT_MATTERS = 14 * 86400
START_BYTES = 2000  # of a Claude chat, which hold its first prompt
END_BYTES = 12_000  # of any chat, which hold its last turn
CODEX_HEAD_BYTES = 1024  # which name the folder
PROMPT = b'"role":"user","content":"'


def read(path, size, offset=0):
    descriptor = os.open(path, os.O_RDONLY)
    data = os.pread(descriptor, size, offset)
    os.close(descriptor)
    return data


def record_at(data, position):
    """Return the JSON object on the line that holds a position."""
    start = data.rfind(b"\n", 0, position) + 1
    return json.loads(data[start : data.index(b"\n", position)].decode())


def open_store(home):
    """Return a connection to acm's memory, which is made if it is not there."""
    import sqlite3

    os.makedirs(home, exist_ok=True)
    store = sqlite3.connect(f"{home}/memory.sqlite3", isolation_level=None)
    if store.execute("PRAGMA user_version").fetchone() == (0,):
        store.execute("PRAGMA journal_mode = WAL")
        store.executescript(f"BEGIN; {inner.memory_schema()} COMMIT;")
    return store


def claude_files(folder):
    """Return the paths of a folder's chats in Claude Code."""
    slug = re.sub("[^A-Za-z0-9]", "-", folder)
    return [entry.path for entry in os.scandir(os.path.expanduser(f"~/.claude/projects/{slug}"))]


def codex_files(folder):
    """Return the paths of a folder's chats in Codex, for which all its files have to be opened."""
    mark = f'"cwd":"{folder}"'.encode()
    found = []
    for day, _, names in os.walk(os.path.expanduser("~/.codex/sessions")):
        paths = (f"{day}/{name}" for name in names)
        found += [path for path in paths if mark in read(path, CODEX_HEAD_BYTES)]
    return found


def newest_first(paths):
    """Return each file's time, size and path."""
    stats = ((os.stat(path), path) for path in paths)
    return sorted(((stat.st_mtime, stat.st_size, path) for stat, path in stats), reverse=True)


def entry(path, size):
    """Return a Claude chat as `chats` shows it."""
    start = read(path, START_BYTES)
    end = read(path, END_BYTES, size - END_BYTES)
    prompts = [record_at(start, start.find(PROMPT)), record_at(end, end.rfind(PROMPT))]
    first, last = (inner.request_line(prompt["message"]["content"]) for prompt in prompts)
    final = record_at(end, end.rfind(b'"stop_reason"'))
    return {
        "agent": "claude",
        "chat": final["sessionId"],
        "updated": f"{final['timestamp'].partition('.')[0]}Z",
        "folder": final["cwd"],
        "branch": final["gitBranch"],
        "first": first,
        "last": last,
        "ended": "done" if final["message"]["stop_reason"] == "end_turn" else "unfinished",
    }


def chats():
    """Return the list. Programs made the corpus's Codex chats, so only a limit gets one into it."""
    folder = os.getcwd()
    home = os.environ.get("ACM_HOME") or os.path.expanduser("~/.agent-cowork-memory")
    store = open_store(home)
    assert not store.execute("SELECT 1 FROM settings WHERE key IN ('exclude', 'agents')").fetchall()
    assert not store.execute("SELECT 1 FROM tombstones").fetchall()
    assert not store.execute("SELECT 1 FROM members WHERE thread != ''").fetchall()
    peoples = newest_first(claude_files(folder))
    programs = newest_first(codex_files(folder))
    entries = [entry(path, size) for _, size, path in peoples[:LISTED]]
    newest, _, _ = peoples[0]
    for touched, size, path in programs:
        if touched > newest - LIMIT_MATTERS:
            assert b"usage_limit_exceeded" not in read(path, END_BYTES, size - END_BYTES)
    return {"chats": entries, "more": len(peoples) + len(programs) - len(entries)}


def main():
    inner.acm()  # loads it now, as a server would have
    for line in sys.stdin:
        request = json.loads(line)
        result = {}
        if request.get("method") == "tools/call":
            result = {"content": [{"type": "text", "text": json.dumps(chats())}]}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


if __name__ == "__main__":
    main()
