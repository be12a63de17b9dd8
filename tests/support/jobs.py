"""A chat that delegates, and the little that tests of jobs have in common."""

import os
import shlex
import uuid

from . import standin as do
from . import warm
from .mcp import Client
from .sandbox import process, throwaway_home, until

WORKERS = ("codex", "claude", "opencode", "cursor", "gemini", "copilot")
ACTIVE = ("queued", "running")


class Boss(Client):
    """An MCP client with shorthands for one job at a time. Each gives the job's object."""

    def __init__(self, cli, agent="claude", chat=None, **options):
        super().__init__(cli, agent, chat, **options)
        self.cli = cli

    def delegate(self, *tasks, seconds=None):
        """Delegate the tasks and return the list of their jobs."""
        return self.call("delegate", summary="Plan the trip", tasks=tasks, seconds=seconds)["jobs"]

    def run(self, to, task="Write plan.md", **fields):
        """Delegate one task, and return its job once that has ended."""
        return self.delegate({"to": to, "task": task, **fields})[0]

    def start(self, to, task="Write plan.md", **fields):
        """Delegate one task, and return its job without waiting."""
        return self.delegate({"to": to, "task": task, **fields}, seconds=0)[0]

    def control(self, job, action, text=None):
        """Apply an action of the `job` tool, and return the job as it then is."""
        return self.call("job", id=job["id"], action=action, text=text)["jobs"][0]

    def ended(self, job):
        """Wait for a job to end, and return it."""

        def outcome():
            jobs = self.call("delegate_wait", seconds=1)["jobs"]
            return [one for one in jobs if one["id"] == job["id"] and one["state"] not in ACTIVE]

        return until(outcome, timeout=60)[0]

    def status(self, job):
        """Return the job as `acm status` has it, which collects nothing."""
        return next(one for one in self.cli.json("status")["jobs"] if one["id"] == job["id"])

    def timeline(self):
        """Return the text of each entry in the project's timeline."""
        return [entry.get("text", "") for entry in self.call("context", full=True)["timeline"]]


class Gate:
    """Holds a stand-in at `gate.step` until `gate.open()`."""

    def __init__(self):
        self.path = throwaway_home().parent / f"gate-{uuid.uuid4().hex}"
        self.step = do.wait_for(self.path)

    def open(self):
        self.path.touch()


def runs_acm(cli, *args, bare=False):
    """Return a step in which the worker runs acm's command line, under --json."""
    return do.run(shlex.join(cli.argv("--json", *args)), bare)


def all_gone(*pids):
    """Wait until none of these processes runs."""
    until(lambda: not any(map(process, pids)))


def nothing_left(sandbox):
    """Wait until only what the test itself started still runs."""

    def is_own(one):
        parent = process(one.parent)
        return one.parent == os.getpid() or (parent and warm.__file__ in parent.command)

    # Twice, as one look misses a process whose parent starts it and ends in the meantime.
    until(lambda: all(map(is_own, sandbox.processes() + sandbox.processes())))
