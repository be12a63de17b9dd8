"""A tour of every tool and command, which notes the keys that their results have."""

import json
import time
from collections import defaultdict

from . import standin as do
from .chats import ClaudeChat, CodexChat
from .jobs import Gate
from .repos import write

TURN = {
    "user": "Plan the ferry trip. Never book a night bus.",
    "assistant": "Day 1 is Miyajima.",
    "actions": [
        {"run": "make test"},
        {"edit": "plan.md"},
        {"plan": [["Book the ferry", "pending"]]},
        {"run": "make check", "output": "no dates", "exit": 2},
    ],
}


def key_paths(value, above=""):
    """Yield the keys in a result, such as `hits.id` for the ids of its hits."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, above)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield above + key
            yield from key_paths(item, f"{above}{key}.")


def ago(seconds):
    return time.time() - seconds


class Tour:
    """`keys` gains the key paths of each tool by its name, and of each command as "acm NAME"."""

    def __init__(self, acm, connect, standin):
        self.acm = acm
        self.standin = standin
        self.claude = connect("claude")
        self.codex = connect("codex")
        self.keys = defaultdict(set)

    def tool(self, name, client=None, /, **arguments):
        """Call a tool, by default as Claude Code, and return its result with the keys noted."""
        result = (client or self.claude).attempt(name, **arguments)
        heading = "error" if "message" in result else name
        self.keys[heading].update(key_paths(result))
        return result

    def command(self, name, *arguments):
        """Run a command, and return its result with the keys noted."""
        result = json.loads(self.acm("--json", name, *arguments, code=None))
        self.keys[f"acm {name}"].update(key_paths(result))
        return result

    def take(self):
        """Take the whole tour and return `keys`."""
        self.chats()
        self.notes()
        self.jobs()
        self.context()
        self.upkeep()
        return self.keys

    def chats(self):
        """Write some chats, two of them stopped by a limit, and read, resume and index them."""
        project = self.acm.cwd
        self.stopped = CodexChat(project, [TURN], "limit", at=ago(seconds=120))
        turn = {"user": "Price the hotel", "actions": [{"edit": "hotel.md"}]}
        ClaudeChat(project, [turn], at=ago(seconds=60))
        write(project / "plan.md", "Day 1\n")
        self.tool("context")
        self.tool("resume")
        self.tool("resume", chat=self.stopped.id)
        self.tool("chats", unknown=True)
        self.tool("read", id=f"{self.stopped.id}#1")
        self.command("resume", self.stopped.id, "--out", project.parent / "handoff.json")
        self.command("index")
        ClaudeChat(project.parent, [TURN], "limit", at=ago(seconds=30))
        self.command("usage")

    def notes(self):
        """Add, correct, mark, read and share notes, and add a record."""
        text = "The budget is 800, as README.md says"
        old = self.tool("note_add", text=text, tier="long", section="Money")
        source = f"{self.stopped.id}#1"
        text = "The budget is 900, as README.md says"
        new = self.tool("note_add", text=text, supersedes=old["id"], sources=[source])
        self.tool("note_add", text="The budget is 950")
        self.tool("note_mark", id=new["id"], as_="useful")
        self.tool("note_mark", id=new["id"], as_="pinned")
        write(self.acm.cwd / "README.md", "changed\n")
        work = {"action_type": "test", "summary": "Ferry", "outcome": "ok"}
        record = self.tool("record", **work, event_key="k", metadata={"n": 1})
        for name in (new["id"], old["id"], record["id"], "n_0"):
            self.tool("read", id=name)
        self.command("notes", "--history")
        self.command("share")

    def jobs(self):
        """Take a job from its question to its merge, start two that go wrong, and search."""
        self.standin(
            "codex",
            do.edit("ferry.md"),
            do.command("make", "boom", 1),
            do.say("QUESTION: Which ferry?"),
        )
        self.standin("gemini", do.replay("denied"))
        tasks = [{"to": "codex", "task": "Book the ferry", "worktree": True, "verify": "make"}]
        (job,) = self.tool("delegate", summary="Ferry", tasks=tasks)["jobs"]
        self.tool("read", id=job["id"])
        self.tool("job", id=job["id"], action="reply", text="The first")
        self.tool("job", id=job["id"], action="reply", text="The first", seconds=0)
        self.tool("delegate_wait")
        self.tool("job", id=job["id"], action="diff")
        self.command("jobs")
        self.tool("job", id=job["id"], action="merge")
        for agent in ("gemini", "cursor"):
            self.tool("delegate", summary="Hotel", tasks=[{"to": agent, "task": "Book it"}])
        self.tool("note_search", query="ferry budget", limit=50)
        self.command("log")

    def context(self):
        """Ask where the project stands while a job runs and another chat holds a file."""
        gate = Gate()
        worker = self.standin("claude", gate.step)
        tasks = [{"to": "claude", "task": "Pack", "worktree": True}]
        (job,) = self.tool("delegate", summary="Pack", tasks=tasks, seconds=0)["jobs"]
        worker.started()
        self.tool("job", id=job["id"], action="reply", text="Lightly")
        self.tool("context", self.codex, thread="Hotels", hold=["plan.md"])
        self.tool("context", hold=["plan.md"], full=True)
        self.command("status", "--chat", self.claude.chat)
        self.command("context", "--release", "plan.md")
        gate.open()
        self.acm("watch", job["id"])
        self.acm("job", job["id"], "merge")
        self.tool("delegate_wait")

    def upkeep(self):
        """Run the commands that look after the memory and the agents' settings."""
        backup = self.command("backup")["path"]
        note = self.command("note", "The budget is 950")["id"]
        self.command("tidy")
        self.command("review")
        self.command("config")
        self.command("config", "--export")
        self.command("forget", note, "--yes")
        self.command("import", backup)
        self.command("restore", backup)
        self.command("setup", "codex", "--dry-run")
        self.command("setup", "--print")
        self.command("setup")
        self.command("doctor")
