"""Run acm under a fault, and look at what it left on disk.

A fault is a few lines of Python that run in acm's process before acm does: `under(acm, full_disk(4096))` is a Cli.
"""

import contextlib
import sqlite3
from dataclasses import dataclass

from .cli import Cli
from .store import sql

# Root may write anything. Without its capabilities it is held to a file's mode, like any other owner.
UNPRIVILEGED = """\
import ctypes
libc, no_new_privileges, version_3 = ctypes.CDLL(None), 38, 0x20080522
assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
assert libc.capset((ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()) == 0
"""


@dataclass(frozen=True)
class FaultyCli(Cli):
    fault: str = ""

    def argv(self, *args):
        words = super().argv(*args)
        words[words.index("-c") + 1] = (
            f"exec({self.fault!r}, {{}})\n" + words[words.index("-c") + 1]
        )
        return words


def under(cli, fault):
    return FaultyCli(**vars(cli), fault=fault)


def full_disk(size):
    """The kernel refuses to write past `size` bytes of any file."""
    return f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({size}, resource.RLIM_INFINITY))\n"


def killed_at_byte(size):
    """The process dies in the middle of the first write that passes `size` bytes of a file."""
    fatal = "import signal\nsignal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    return fatal + full_disk(size) + "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


def killed_at_statement(pattern, count=1):
    """SIGKILL comes just as SQLite starts the `count`th statement that matches."""
    return f"""\
import os, re, sqlite3
seen, connect = [], sqlite3.connect
def trace(statement):
    seen.extend(re.findall({pattern!r}, statement)[:1])
    if len(seen) == {count}:
        os.kill(os.getpid(), 9)
def traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(trace)
    return connection
sqlite3.connect = traced
"""


def at_file_change(count, action, under="", lasting=False):
    """Run a line of Python just before the `count`th change to a file whose path holds `under`.

    A lasting fault also comes before every later write. The line may use `errno`, `os`, `signal`, `sys`
    and `event`, the name of the call.
    """
    return f"""\
import errno, os, signal, sys
seen = []
def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    changes = writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.chmod")
    if changes and {str(under)!r} in str(arguments[:2]):
        seen.append(event)
        if len(seen) == {count} or ({lasting} and writes and len(seen) > {count}):
            {action}
sys.addaudithook(audit)
"""


@contextlib.contextmanager
def write_lock(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=20)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def query(path, statement, *values):
    """The first column of each row that a statement gives. A change is committed."""
    return [row[0] for row in sql(path.parent, statement, *values, file=path.name)]


def assert_sound(state):
    """Every store in the folder passes SQLite's checks, and its search index passes its own."""
    stores = list(state.glob("*.sqlite3"))
    assert stores
    for path in stores:
        assert query(path, "PRAGMA integrity_check") == ["ok"], path
        for index in query(
            path, "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE%'"
        ):
            query(path, f"INSERT INTO {index} ({index}) VALUES ('integrity-check')")


def holding(folder, text):
    """The files under a folder whose bytes hold a text, in any letter case, by relative path."""
    found = []
    for path in sorted(folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # a log goes when its last reader does
            if path.is_file() and text.lower().encode() in path.read_bytes().lower():
                found.append(str(path.relative_to(folder)))
    return found
