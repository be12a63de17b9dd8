"""A stand-in for an agent's headless run: what a test says that it does, and what it recorded.

A step is a list, [method of worker.Worker, arguments...]; the functions here make them.
"""

import json
from types import SimpleNamespace

from .repos import write as write_file
from .sandbox import until

VERSIONS = {
    "codex": "codex-cli 0.177.3",
    "claude": "2.1.358 (Claude Code)",
    "opencode": "1.19.5",
    "cursor": "2026.10.22",
    "gemini": "0.72.0",
    "copilot": "GitHub Copilot CLI 1.0.102.",
    "kilo": "7.7.9",
    "pi": "1.10.0",
}
FLAGS = {  # what each prints for --help
    "codex": (
        "exec resume --json --approve-for-me --skip-git-repo-check --sandbox --model --config --cd"
    ),
    "claude": (
        "--print --permission-mode --output-format --verbose --session-id --resume --mcp-config "
        "--allowedTools"
    ),
    "opencode": "run --format --title --model --session --print-logs --log-level --dir --auto",
    "cursor": (
        "--print --output-format --auto-review --trust --approve-mcps --workspace --model --resume"
    ),
    "gemini": "--skip-trust --approval-mode --output-format --session-id --resume --policy --model",
    "copilot": (
        "--output-format --no-ask-user --allow-tool --assisted-approval --session-id --resume "
        "--model"
    ),
    "pi": "--print --mode --session-id --session --tools --model",
}
FLAGS["kilo"] = FLAGS["opencode"]


class StandIn:
    """A program on PATH in an agent's place.

    Each run follows the next script; the last one serves every run after it.
    """

    def __init__(self, sandbox, agent, *steps, when=None, chat=None, version=None, help=None):
        self.folder = sandbox.root / "standins" / agent
        self.plan = {
            "version": version or VERSIONS[agent],
            "help": help or FLAGS[agent],
            "scripts": [],
        }
        steps = steps or [say("Done.")]
        self.then(*steps, when=when, chat=chat)
        name = "cursor-agent" if agent == "cursor" else agent
        self.program = sandbox.install(name, "worker", agent, self.folder)

    def then(self, *steps, when=None, chat=None):
        """Add a script, and return this stand-in.

        With `when`, the script stands outside the order and serves any run whose stdin holds that
        text.
        """
        self.plan["scripts"].append({"steps": steps, "when": when, "chat": chat})
        draft = write_file(self.folder / "plan.new", json.dumps(self.plan, default=str))
        draft.replace(self.folder / "plan.json")
        return self

    @property
    def runs(self):
        """Return every run so far, oldest first.

        Each has argv, env, cwd, pid, ppid, stdin, chat, ran and grandchildren.
        """
        return [
            SimpleNamespace(**json.loads(path.read_bytes()))
            for path in sorted(self.folder.glob("run-*.json"))
        ]

    def started(self, count=1):
        """Wait for the `count`th run to start, and return it."""
        return until(lambda: self.runs[count - 1 :])[0]


def say(text):
    """Report an assistant message; the last is the answer."""
    return ["say", text]


def command(line, output="", exit=0):
    """Report a command, without running it."""
    return ["command", line, output, exit]


def run(line, bare=False):
    """Really run a shell line, report it, and add {line, output, exit} to `ran`.

    `bare` keeps only HOME and PATH of the environment.
    """
    return ["run", line, bare]


def edit(path, text="edited\n"):
    """Write a file and report the edit; with text=None, only claim to."""
    return ["edit", path, text]


def write(path, text="written\n"):
    """Write a file and report nothing."""
    return ["write", path, text]


def replay(name):
    """Play the agent's headless sample (done, denied or limit) with its stderr and exit code."""
    return ["replay", name]


def transcript(*turns, ending="done"):
    """Write this run's chat (Codex and Claude only). A turn's `user` defaults to stdin's text."""
    return ["transcript", turns or [{}], ending]


def emit(line):
    """Print a line as it is, or an object as JSON."""
    return ["emit", line]


def stderr(text):
    return ["stderr", text]


def sleep(seconds):
    return ["sleep", seconds]


def wait_for(path):
    """Stall until a file exists, to keep a job running for just as long as the test needs."""
    return ["wait_for", path]


def grandchild(detached=False):
    """Leave a long sleep running, and add its pid to `grandchildren`.

    If `detached`, it is in a session of its own.
    """
    return ["grandchild", detached]


def ignore_sigterm():
    return ["ignore_sigterm"]


def exit(code):
    """Stop here, with no closing event."""
    return ["exit", code]
