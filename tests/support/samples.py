"""Install tests/samples in the throwaway home, as if the chats were of the test's project."""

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
    "kilo": {"kilo/kilo.sql": ".local/share/kilo/kilo.db"},
    "pi": {"pi/.pi": ".pi"},
}
PLACES["cursor"] = PLACES["cursor-transcripts"] | PLACES["cursor-cli"] | PLACES["cursor-ide"]
EVERY = ("codex", "claude", "cursor", "opencode", "gemini", "copilot")
# A varint of protobuf has seven bits of the number in each byte, lowest first. The eighth bit says
# that another byte follows.
VARINT_BASE = 128


def claude_slug(folder):
    """Return Claude Code's name for a folder.

    Each UTF-16 unit that is no ASCII letter or digit becomes a dash, so an emoji becomes two.
    """
    text = re.sub(r"[\U00010000-\U0010FFFF]", "--", str(folder))
    return re.sub(r"[^A-Za-z0-9]", "-", text)


def cursor_slug(folder):
    """Return Cursor's name for a folder."""
    return re.sub(r"[^A-Za-z0-9]+", "-", str(folder)).strip("-")


def pi_slug(folder):
    """Return pi's name for a folder."""
    return "--" + re.sub(r"[/\\:]", "-", str(folder).removeprefix("/")) + "--"


def spellings(project, home):
    """Return every form in which the agents write a project's path, and last the home's."""
    digests = [hashlib.new(kind, bytes(project)).hexdigest() for kind in ("md5", "sha256")]
    return [
        project.as_uri(),
        str(project),
        pi_slug(project),
        claude_slug(project),
        cursor_slug(project),
        *digests,
        str(home),
    ]


def relocate(text, project):
    """Return sample text with `project` and the throwaway home in place of the samples' own."""
    assert not re.search(r"""['"\\]""", str(project)), (
        "such a path would need escaping in JSON and SQL"
    )
    old = spellings(ORIGIN, ORIGIN.parent)
    new = spellings(Path(project), throwaway_home())
    moves = dict(zip(old, new))
    pattern = "|".join(map(re.escape, moves))
    return re.sub(pattern, lambda found: moves[found[0]], text)


def install(project, *names):
    """Install the named PLACES (by default EVERY), and return the files written."""
    written = []
    for name in names or EVERY:
        for source, place in PLACES[name].items():
            top = SAMPLES / source
            files = sorted(top.rglob("*")) if top.is_dir() else [top]
            for file in files:
                if file.is_file():
                    inner = relocate(str(file.relative_to(top)), project).removesuffix(".sql")
                    written.append(copy(file, throwaway_home() / place / inner, project))
    return written


def copy(source, target, project):
    """Install one sample, relocated and dated by its last record, and return its path.

    A dump of a database becomes the database.
    """
    if source.suffix == ".db":
        return write(target, source.read_bytes())
    text = relocate(source.read_bytes().decode(), project)
    if source.suffix == ".sql" or target.suffix == ".sqlite":
        assert not target.exists(), f"{target} is already there"
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(target)) as db, db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA secure_delete = ON")  # or the samples' own paths stay in free space
            if source.suffix == ".sql":
                db.executescript(text)
            else:
                index_threads(db, [json.loads(line) for line in text.splitlines()])
            if target.name == "store.db":
                readdress_blobs(db, project)
    else:
        write(target, move_history_base(text, source, project))
    # "timestamp":"2026-01-05T09:00:00.000Z"
    if times := re.findall(r'"timestamp":"([\d:T.-]+)Z"', text):
        date = datetime.fromisoformat(max(times) + "+00:00").timestamp()
        os.utime(target, (date, date))
    elif "cursor" in source.parts:
        os.utime(target, (UNDATED, UNDATED))
    return target


def move_history_base(text, source, project):
    """Return the text with the byte offset in its `history_base` corrected.

    A Codex chat that spans files names an offset in the earlier one, which longer paths move.
    """

    def moved(found):
        start, thread, offset = found.groups()
        (earlier,) = source.parent.glob(f"*{thread}.jsonl")
        kept = earlier.read_bytes()[: int(offset)].decode()
        return start + str(len(relocate(kept, project).encode()))

    # "history_base":{"thread_id":"ID",…,"end_byte_offset":20480
    pattern = r'("history_base":\{"thread_id":"([^"]+)"[^}]*"end_byte_offset":)(\d+)'
    return re.sub(pattern, moved, text)


def index_threads(db, rows):
    """Make Codex's table of threads from these rows."""
    columns = ", ".join(rows[0])
    marks = ", ".join(f":{column}" for column in rows[0])
    db.execute(f"CREATE TABLE threads ({columns})")
    db.executemany(f"INSERT INTO threads VALUES ({marks})", rows)


def readdress_blobs(db, project):
    """Relocate the blobs of a Cursor store, and rename them to match.

    A blob is named by its SHA-256, and a root blob (protobuf) lists those before it by name.
    """

    def folder_field(folder):
        """Return the folder as protobuf's field 9: a tag, the length as a varint, and the URI."""
        uri = folder.as_uri().encode()
        high, low = divmod(len(uri), VARINT_BASE)
        varint = [VARINT_BASE + low, high] if high else [low]
        return b"\x4a" + bytes(varint) + uri

    renamed = {}
    blobs = db.execute("SELECT rowid, id, data FROM blobs ORDER BY rowid").fetchall()
    for rowid, old, data in blobs:
        data = data.replace(folder_field(ORIGIN), folder_field(Path(project)))
        for before, after in renamed.items():
            data = data.replace(bytes.fromhex(before), bytes.fromhex(after))
        renamed[old] = hashlib.sha256(data).hexdigest()
        db.execute("UPDATE blobs SET id = ?, data = ? WHERE rowid = ?", (renamed[old], data, rowid))
    (stored,) = db.execute("SELECT value FROM meta WHERE key = '0'").fetchone()
    meta = json.loads(bytes.fromhex(stored))
    meta["latestRootBlobId"] = renamed[meta["latestRootBlobId"]]
    stored = json.dumps(meta, separators=(",", ":")).encode().hex()
    db.execute("UPDATE meta SET value = ? WHERE key = '0'", (stored,))
