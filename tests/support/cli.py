"""acm's command line, as a subprocess."""

import json
import os
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Optional

from .sandbox import TESTS, throwaway_home
from .warm import Launcher, configures_python

ACM = TESTS.parent / "acm.py"
# Runs a script as __main__ from cached bytecode.
# Compiling acm.py afresh would be most of a test's time.
LOADER = """\
def load():
    import sys
    from importlib.machinery import SourceFileLoader
    sys.pycache_prefix, *sys.argv = sys.argv[1:]
    code = SourceFileLoader("__main__", sys.argv[0]).get_code("__main__")
    sys.pycache_prefix = None
    globals()["__file__"] = sys.argv[0]
    return code
exec(globals().pop("load")())
"""


@dataclass(frozen=True)
class Cli:
    """A way to run acm: in which folder, with which flags and in which environment."""

    cwd: Path
    cache: Optional[Path] = None  # where bytecode goes; None runs a plain script, as a user would
    script: Path = ACM
    env: dict = field(default_factory=dict)  # on top of os.environ; None unsets
    flags: tuple = ()  # before every command, such as ("--profile", "work")
    timeout: float = 60
    launcher: Optional[Launcher] = None  # runs a command more quickly, where it can
    prelude: str = ""  # Python that runs in acm's process before acm does

    def using(self, **changes):
        """Return a copy with other fields; `env` adds to this one's."""
        changes["env"] = {**self.env, **changes.get("env", {})}
        return replace(self, **changes)

    def argv(self, *args):
        """Return the whole command line, from `python3` on."""
        loader = []
        if self.cache:
            options = "-S" if configures_python(self.env) else "-IS"
            loader = [options, "-c", f"exec({self.prelude!r}, {{}})\n{LOADER}", self.cache]
        return [str(word) for word in ("python3", *loader, self.script, *self.flags, *args)]

    def environment(self):
        """Return the environment to run in, whose HOME must be a throwaway one."""
        merged = {**os.environ, **self.env}
        env = {name: str(value) for name, value in merged.items() if value is not None}
        throwaway_home(env)
        return env

    def start(self, *args, **options):
        """Return a running Popen, with three binary pipes unless `options` say otherwise."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = pipes | options
        return subprocess.Popen(self.argv(*args), cwd=self.cwd, env=self.environment(), **options)

    def run(self, *args, stdin="", code=0):
        """Run a command and return its CompletedProcess, with text output.

        It must exit with `code` (None: any) and show no traceback.
        """
        data = stdin.encode() if isinstance(stdin, str) else stdin
        done = self.execute(args, data)
        done.args = args
        done.stdout = done.stdout.decode()
        done.stderr = done.stderr.decode(errors="replace")
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        assert code in (None, done.returncode), (
            f"exit {done.returncode}, not {code}\n{done.stdout}{done.stderr}"
        )
        return done

    def execute(self, args, data):
        """Run a command with `data` on stdin, and return its CompletedProcess unchecked."""
        env = self.environment()
        if self.is_warm():
            words = self.words(*args)
            return self.launcher.run(words, self.cwd, env, data, self.timeout, self.prelude)
        options = {"cwd": self.cwd, "env": env, "timeout": self.timeout}
        return subprocess.run(self.argv(*args), input=data, capture_output=True, **options)

    def serve(self, *args, stderr):
        """Return a running process that has the pipes `stdin` and `stdout`."""
        if self.is_warm():
            words = self.words(*args)
            return self.launcher.start(words, self.cwd, self.environment(), stderr, self.prelude)
        return self.start(*args, stderr=stderr)

    def start_on(self, terminal, *args):
        """Return a running process whose three streams are one open file."""
        if self.is_warm():
            words = self.words(*args)
            env = self.environment()
            return self.launcher.start_on([terminal] * 3, words, self.cwd, env, self.prelude)
        return self.start(*args, stdin=terminal, stdout=terminal, stderr=terminal)

    def is_warm(self):
        """Return whether a fork may run it: not if the way acm starts is part of the test."""
        is_usual = type(self) is Cli and self.cache and self.launcher
        return is_usual and self.launcher.suits(self.script, self.environment())

    def words(self, *args):
        """Return acm's own arguments, as strings."""
        return [str(word) for word in (*self.flags, *args)]

    def __call__(self, *args, **options):
        """Run a command and return what it printed."""
        return self.run(*args, **options).stdout

    def json(self, *args, **options):
        """Run a command under --json and return the object that it printed."""
        return json.loads(self("--json", *args, **options))
