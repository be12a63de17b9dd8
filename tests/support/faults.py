"""Run acm under a fault, and look at what it left on disk.

A fault is a few lines of Python that run in acm's process before acm does.
`under(acm, full_disk(4096))` is a Cli. In a warm fork, acm has imported its names by then: a fault
that replaces one of those needs `acm.using(launcher=None)`.
"""

import contextlib
import sqlite3

from .store import sql

# Root may write anything. Without its capabilities it is held to a file's mode, like any owner.
UNPRIVILEGED = """\
import ctypes
libc = ctypes.CDLL(None)
no_new_privileges = 38
version_3 = 0x20080522
assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
assert libc.capset((ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()) == 0
"""


def under(cli, fault):
    """Return a copy of a Cli that runs under a fault."""
    assert cli.cache, "a plain script takes no prelude"
    if "RLIMIT_FSIZE" in fault:  # a fork prints to files, which this would refuse too
        return cli.using(prelude=fault, launcher=None)
    return cli.using(prelude=fault)


def full_disk(size):
    """Return a fault in which the kernel refuses to write past `size` bytes of any file."""
    return f"""\
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, resource.RLIM_INFINITY))
"""


def killed_at_byte(size):
    """Return a fault that kills acm in the first write that passes `size` bytes of a file."""
    fatal = "import signal\nsignal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    return fatal + full_disk(size) + "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


def killed_at_statement(pattern, count=1):
    """Return a fault that kills acm as SQLite starts the `count`th statement that matches."""
    return f"""\
import os, re, sqlite3
seen = []
connect = sqlite3.connect
sigkill = 9
def trace(statement):
    if re.search({pattern!r}, statement):
        seen.append(statement)
    if len(seen) == {count}:
        os.kill(os.getpid(), sigkill)
def traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(trace)
    return connection
sqlite3.connect = traced
"""


def at_file_change(count, action, under="", lasting=False):
    """Return a fault that runs `action`, a line of Python, before the `count`th change to a file.

    Only files whose paths hold `under` count. A lasting fault also comes before every later write.
    The line may use `errno`, `os`, `signal`, `sys` and `event`, the name of the call.
    """
    return f"""\
import errno, os, signal, sys
seen = []
changing = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.chmod")
def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    changes = writes or event in changing
    if changes and {str(under)!r} in str(arguments[:2]):
        seen.append(event)
        if len(seen) == {count} or ({lasting} and writes and len(seen) > {count}):
            {action}
sys.addaudithook(audit)
"""


@contextlib.contextmanager
def write_lock(path):
    """Hold a database's write lock for the length of a `with` block."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=20)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def query(path, statement, *values):
    """Run and commit a statement, and return the first column of each row."""
    return [row[0] for row in sql(path.parent, statement, *values, file=path.name)]


def assert_sound(state):
    """Assert that every store in the folder, and its search index, passes SQLite's checks."""
    stores = list(state.glob("*.sqlite3"))
    assert stores
    for path in stores:
        assert query(path, "PRAGMA integrity_check") == ["ok"], path
        indexes = "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE%'"
        for index in query(path, indexes):
            query(path, f"INSERT INTO {index} ({index}) VALUES ('integrity-check')")


def holding(folder, text):
    """Return the relative paths of the files under a folder that hold a text, in any case."""
    found = []
    for path in sorted(folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # a log goes when its last reader does
            if path.is_file() and text.lower().encode() in path.read_bytes().lower():
                found.append(str(path.relative_to(folder)))
    return found
