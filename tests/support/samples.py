"""Install tests/samples in the throwaway home, as if the chats had taken place in the test's project."""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
from datetime import datetime
from pathlib import Path

from .repos import write
from .sandbox import TESTS, throwaway_home

SAMPLES = TESTS / "samples"
ORIGIN = Path("/home/dev/trip")
UNDATED = 1797935420  # when Cursor's samples end; its transcripts are dated by the file alone
PLACES = {  # name: {path under samples/: path under the home}
    "codex": {"codex/.codex": ".codex"},
    "codex-index": {"codex/state_5-threads.jsonl": ".codex/state_5.sqlite"},
    "claude": {"claude/.claude": ".claude"},
    "cursor-transcripts": {"cursor/projects": ".cursor/projects"},
    "cursor-cli": {"cursor/chats": ".cursor/chats"},
    "cursor-ide": {"cursor/User": ".config/Cursor/User"},
    "opencode": {"opencode/opencode.sql": ".local/share/opencode/opencode.db"},
    "opencode2": {"opencode/v2/opencode.sql": ".local/share/opencode/opencode.db"},
    "gemini": {"gemini/.gemini": ".gemini"},
    "copilot": {"copilot/.copilot": ".copilot"},
}
PLACES["cursor"] = PLACES["cursor-transcripts"] | PLACES["cursor-cli"] | PLACES["cursor-ide"]
EVERY = ("codex", "claude", "cursor", "opencode", "gemini", "copilot")


def claude_slug(folder):
    return "".join(
        c if c.isascii() and c.isalnum() else "--" if ord(c) > 0xFFFF else "-" for c in str(folder)
    )


def cursor_slug(folder):
    return re.sub(r"[^A-Za-z0-9]+", "-", str(folder)).strip("-")


def spellings(project, home):
    """Every form in which the agents write a project's path, and last the home's."""
    digests = [hashlib.new(kind, bytes(project)).hexdigest() for kind in ("md5", "sha256")]
    return [
        project.as_uri(),
        str(project),
        claude_slug(project),
        cursor_slug(project),
        *digests,
        str(home),
    ]


def relocate(text, project):
    """Sample text, with the samples' project and home turned into `project` and the throwaway home."""
    assert not re.search(r"""['"\\]""", str(project)), (
        "such a path would need escaping in JSON and SQL"
    )
    moves = dict(zip(spellings(ORIGIN, ORIGIN.parent), spellings(Path(project), throwaway_home())))
    return re.sub("|".join(map(re.escape, moves)), lambda found: moves[found[0]], text)


def install(project, *names):
    """Install the named PLACES (by default EVERY), and return the files written."""
    written = []
    for name in names or EVERY:
        for source, place in PLACES[name].items():
            top = SAMPLES / source
            for file in sorted(top.rglob("*")) if top.is_dir() else [top]:
                if file.is_file():
                    inner = relocate(str(file.relative_to(top)), project).removesuffix(".sql")
                    written.append(copy(file, throwaway_home() / place / inner, project))
    return written


def copy(source, target, project):
    if source.suffix == ".db":
        return write(target, source.read_bytes())
    text = relocate(source.read_bytes().decode(), project)
    if source.suffix == ".sql" or target.suffix == ".sqlite":
        assert not target.exists(), f"{target} is already there"
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(target)) as db, db:
            db.execute("PRAGMA journal_mode = WAL")
            if source.suffix == ".sql":
                db.executescript(text)
            else:
                index_threads(db, [json.loads(line) for line in text.splitlines()])
            if target.name == "store.db":
                readdress_blobs(db, project)
    else:
        write(target, move_history_base(text, source, project))
    times = re.findall(r'"timestamp":"([\d:T.-]+)Z"', text)
    date = datetime.fromisoformat(max(times) + "+00:00").timestamp() if times else UNDATED
    if times or "cursor" in source.parts:
        os.utime(target, (date, date))
    return target


def move_history_base(text, source, project):
    """A Codex chat that spans files names a byte offset in the earlier one, which longer paths have moved."""

    def moved(found):
        (earlier,) = source.parent.glob(f"*{found[2]}.jsonl")
        kept = earlier.read_bytes()[: int(found[3])].decode()
        return found[1] + str(len(relocate(kept, project).encode()))

    return re.sub(
        r'("history_base":\{"thread_id":"([^"]+)"[^}]*"end_byte_offset":)(\d+)', moved, text
    )


def index_threads(db, rows):
    db.execute(f"CREATE TABLE threads ({', '.join(rows[0])})")
    db.executemany(f"INSERT INTO threads VALUES ({', '.join(':' + key for key in rows[0])})", rows)


def readdress_blobs(db, project):
    """Cursor's blobs are named by their SHA-256, and a root blob (protobuf) lists those before it by name."""

    def folder_field(folder):
        size, uri = len(folder.as_uri()), folder.as_uri().encode()
        return (
            b"\x4a" + (bytes([size]) if size < 128 else bytes([size & 127 | 128, size >> 7])) + uri
        )

    renamed = {}
    for rowid, old, data in db.execute(
        "SELECT rowid, id, data FROM blobs ORDER BY rowid"
    ).fetchall():
        data = data.replace(folder_field(ORIGIN), folder_field(Path(project)))
        for before, after in renamed.items():
            data = data.replace(bytes.fromhex(before), bytes.fromhex(after))
        renamed[old] = hashlib.sha256(data).hexdigest()
        db.execute("UPDATE blobs SET id = ?, data = ? WHERE rowid = ?", (renamed[old], data, rowid))
    meta = json.loads(
        bytes.fromhex(db.execute("SELECT value FROM meta WHERE key = '0'").fetchone()[0])
    )
    meta["latestRootBlobId"] = renamed[meta["latestRootBlobId"]]
    db.execute(
        "UPDATE meta SET value = ? WHERE key = '0'",
        (json.dumps(meta, separators=(",", ":")).encode().hex(),),
    )
