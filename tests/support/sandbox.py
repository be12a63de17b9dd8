"""A throwaway home, an environment built from nothing, and the end of all started in them."""

import contextlib
import functools
import os
import pwd
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

TESTS = Path(__file__).resolve().parents[1]
REAL_HOME = Path(pwd.getpwuid(os.getuid()).pw_dir).resolve()
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin:/usr/local/bin:/opt/homebrew/bin"
TOOLS = (
    "awk", "basename", "bash", "cat", "chmod", "cp", "cut", "date", "dirname", "echo", "env",
    "false", "find", "git", "grep", "head", "id", "install", "kill", "ln", "ls", "make", "mkdir",
    "mv", "pgrep", "printf", "ps", "readlink", "rm", "sed", "sh", "sleep", "sort", "tail", "tmux",
    "touch", "tr", "true", "uname", "wc", "which",
)  # fmt: skip
POLL_SECONDS = 0.02
KERNEL_THREAD = 0x200000  # a flag in /proc/PID/stat
EXEC_POLL_SECONDS = 0.001
PROGRAM_MODE = 0o755


def throwaway_home(env=os.environ):
    """Return the HOME of `env`.

    Refuses the real one, and a missing one, since programs then look the real one up.
    """
    if not env.get("HOME") or os.path.realpath(env["HOME"]) == str(REAL_HOME):
        raise RuntimeError("HOME must be a throwaway folder: work inside a Sandbox")
    return Path(env["HOME"])


def until(check, timeout=20):
    """Poll `check` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still {value!r} after {timeout} s")
        time.sleep(POLL_SECONDS)
    return value


class Process(NamedTuple):
    """What /proc says of a running process."""

    pid: int
    parent: int
    command: str
    cwd: str


def process(pid):
    """Return the running program `pid`, or None when it is gone or a zombie. Linux only."""
    folder = Path("/proc", str(pid))
    with contextlib.suppress(OSError, ValueError):
        while True:
            # 4242 (any name) STATE PARENT GROUP SESSION TERMINAL FOREGROUND FLAGS …
            status = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            state, parent, _, _, _, _, flags, *_ = status
            if state == b"Z" or int(flags) & KERNEL_THREAD:
                break
            if line := (folder / "cmdline").read_bytes():
                command = os.fsdecode(line).replace("\0", " ").strip()
                return Process(pid, int(parent), command, os.readlink(folder / "cwd"))
            # It has no command line in the middle of an exec or an exit.
            time.sleep(EXEC_POLL_SECONDS)
    return None


def pids():
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


@functools.cache
def system_tools():
    """Return the path of each of TOOLS that this machine has."""
    paths = {tool: shutil.which(tool, path=SYSTEM_PATH) for tool in TOOLS}
    return {tool: path for tool, path in paths.items() if path}


class Sandbox:
    """A place to run in, away from the real home.

    `with Sandbox(empty_folder):` replaces os.environ and the working folder. At its end it kills
    what was started inside, and restores both.
    """

    def __init__(self, root):
        self.root = Path(root).resolve()
        self.home = self.root / "home"
        self.bin = self.root / "bin"
        self.tmp = self.root / "tmp"
        self.cwd = self.root / "cwd"
        self.state = self.home / ".agent-cowork-memory"
        for folder in (self.home, self.bin, self.tmp, self.cwd):
            folder.mkdir()
        (self.bin / "python3").symlink_to(os.path.realpath(sys.executable))
        for tool, path in system_tools().items():
            os.symlink(path, f"{self.bin}/{tool}")

    def environment(self):
        """Return every variable that a program in here gets."""
        return {
            "HOME": str(self.home),
            "PATH": str(self.bin),
            "SHELL": str(self.bin / "sh"),
            "TMPDIR": str(self.tmp),
            "TMUX_TMPDIR": str(self.tmp),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "TZ": "UTC",
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CEILING_DIRECTORIES": str(self.root),
            "GIT_AUTHOR_NAME": "acm tests",
            "GIT_COMMITTER_NAME": "acm tests",
            "GIT_AUTHOR_EMAIL": "tests@example.invalid",
            "GIT_COMMITTER_EMAIL": "tests@example.invalid",
        }

    def __enter__(self):
        self._outside = (dict(os.environ), os.getcwd())
        self._older = pids()
        self._move(self.environment(), self.cwd)
        return self

    def __exit__(self, *_):
        try:
            until(lambda: not self.kill_processes())
        finally:
            self._move(*self._outside)

    @staticmethod
    def _move(env, cwd):
        """Replace the environment and the working folder."""
        kept = {}
        if "PYTEST_CURRENT_TEST" in os.environ:  # pytest removes it, and fails if it is gone
            kept["PYTEST_CURRENT_TEST"] = os.environ["PYTEST_CURRENT_TEST"]
        os.environ.clear()
        os.environ.update(env | kept)
        os.chdir(cwd)

    def processes(self):
        """Return what was started in here and still runs.

        That is any process newer than the sandbox which descends from this one or, being detached,
        names the sandbox in its command line or works in it; and the descendants of those.
        """
        newer = [found for found in map(process, pids() - self._older) if found]
        mark = f"{self.root}/"
        ours = {
            one.pid
            for one in newer
            if one.parent == os.getpid() or mark in f"{one.command} {one.cwd}/"
        }
        while children := {one.pid for one in newer if one.parent in ours} - ours:
            ours |= children
        return [one for one in newer if one.pid in ours]

    def kill_processes(self):
        """Kill what was started in here, and return those processes."""
        found = self.processes()
        for one in found:
            with contextlib.suppress(ProcessLookupError):
                os.kill(one.pid, signal.SIGKILL)
        return found

    def install(self, name, module, *arguments):
        """Put a program on PATH, and return its path.

        It calls `main(*arguments)` of a module in this package.
        """
        program = self.bin / name
        program.unlink(missing_ok=True)  # never write through a link to a system tool
        words = [str(argument) for argument in arguments]
        program.write_text(
            f"#!{os.path.realpath(sys.executable)} -IS\n"
            "import sys\n"
            f"sys.path.append({str(TESTS)!r})\n"
            f"from support.{module} import main\n"
            f"main(*{words!r})\n"
        )
        program.chmod(PROGRAM_MODE)
        return program
