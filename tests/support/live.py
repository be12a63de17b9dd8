"""Run the rig's real agents headless, and read what their model was sent."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from rig.agents.common import merge

from .sandbox import throwaway_home

HEADLESS = {
    "codex": "codex exec --json --approve-for-me --skip-git-repo-check",
    "claude": "claude -p --permission-mode auto --output-format stream-json --verbose",
    "opencode": "opencode run --format json",
    "gemini": "gemini --skip-trust --approval-mode auto_edit -o stream-json",
    "copilot": "copilot --output-format json --no-ask-user --allow-tool write",
    "kilo": "kilo run --format json",
    "pi": "pi -p --mode json",
}
# For the fixture `agent`, which has OpenCode 2.x take the place of 1.x.
EVERY_AGENT = [*HEADLESS, "opencode2"]
NEED_SETUP = ("gemini", "pi")  # they take no server for one run
# Copilot CLI has no setting that approves tools, so this stands for the user's yes.
APPROVAL = {"copilot": ["--allow-tool", "acm"]}
CHAT_KEYS = ("thread_id", "session_id", "sessionID", "sessionId")
# The other agents take --resume.
RESUME_WORDS = {"codex": "resume", "opencode": "-s", "kilo": "-s", "pi": "--session-id"}
SHOWN_CHARACTERS = 3000  # of each output, when a run fails
SPARE_SECONDS = 60  # that a command may take beyond its wait for a job


def call(tool, /, **arguments):
    """Return the script line that calls a tool. An argument's name loses a trailing underscore."""
    named = {name.removesuffix("_"): value for name, value in arguments.items()}
    return f"@call {tool} {json.dumps(named, default=str)}"


def job_from(acm, *args, seconds=400):
    """Return the one job of a command, once it has ended or needs attention.

    Real agents can outlast the default wait.
    """
    patient = acm.using(timeout=seconds + SPARE_SECONDS)
    (job,) = patient.json(*args, "--seconds", seconds, code=None)["jobs"]
    return job


def let_kilo_run(home, pattern):
    """Allow Kilo some shell commands. By default it asks before all but the simplest."""
    merge(home / ".config/kilo/kilo.json", permission={"bash": {pattern: "allow"}})


def strings(value):
    """Yield every string value inside a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from strings(part)


def said_in(agent, event):
    """Return what the model says in one event of an agent's output, or None."""
    if agent == "codex" and event.get("item", {}).get("type") == "agent_message":
        return event["item"]["text"]
    if agent == "claude" and event["type"] == "result":
        return event.get("result")
    if agent in ("opencode", "kilo") and event["type"] == "text":
        return event["part"]["text"]
    if agent == "gemini" and event.get("role") == "assistant":
        return event["content"]
    if agent == "copilot" and event["type"] == "assistant.message":
        return event["data"]["content"]
    if agent == "pi" and event["type"] == "turn_end":
        return event["message"]["content"][0].get("text")
    return None


class Run(NamedTuple):
    """A finished headless run of an agent."""

    agent: str
    code: int
    stdout: str
    stderr: str
    sent: str  # Rig.sent for this agent, over the time of the run

    @property
    def events(self):
        return [json.loads(line) for line in self.stdout.split("\n") if line.startswith("{")]

    @property
    def chat(self):
        """Return the chat's id, from the first event that has one."""
        for event in self.events:
            if event.get("type") == "session":  # pi's
                return event["id"]
            for key in CHAT_KEYS:
                if key in event:
                    return event[key]
        raise StopIteration

    @property
    def answer(self):
        """Return the last thing said. With no @say in the script, that is the last tool result."""
        for event in reversed(self.events):
            if said := said_in(self.agent, event):
                return said
        return ""

    @property
    def result(self):
        """Return the JSON object in `answer`: what acm gave a script that ends on a call."""
        assert "{" in self.answer, f"no tool result in: {self.answer!r}\n{self.stderr}"
        result, _ = json.JSONDecoder().raw_decode(self.answer, self.answer.index("{"))
        return result


class Rig:
    """The real agents, run in `cwd`. `requests` is a growing list of what the model was sent."""

    def __init__(self, cwd, requests):
        self.cwd = cwd
        self.requests = requests
        self.flags = {}  # by agent, for all its runs

    def count(self, text, since=0):
        """Return how often a text stands in the one request that has it most, from a number on."""
        bodies = ("\n".join(strings(one["body"])) for one in self.requests[since:])
        return max(body.count(text) for body in bodies)

    def sent(self, agent=None, since=0):
        """Return every string that the model was sent, one to a line.

        `agent` keeps to one agent's requests, and `since` to those from that number on.
        """
        bodies = [one["body"] for one in self.requests[since:] if agent in (None, one["agent"])]
        return "\n".join(strings(bodies))

    def start(self, agent, *script, flags=(), resume=None, cwd=None, env=None, **pipes):
        """Start an agent whose prompt is the lines of `script`, and return its Popen."""
        argv = [*HEADLESS[agent].split(), *self.flags.get(agent, ()), *map(str, flags)]
        if resume:
            argv += [RESUME_WORDS.get(agent, "--resume"), resume]
        if agent == "codex":
            argv.append("-")
        cwd = Path(cwd or self.cwd)
        env = {**os.environ, "PWD": str(cwd), **(env or {})}  # OpenCode believes $PWD
        throwaway_home(env)
        with tempfile.TemporaryFile() as prompt:
            prompt.write("\n".join(script).encode() + b"\n")
            prompt.seek(0)
            return subprocess.Popen(
                argv, stdin=prompt, cwd=cwd, env=env, start_new_session=True, **pipes
            )

    def run(self, agent, *script, code=0, timeout=180, **options):
        """Run an agent to its end, which must be exit `code` (None: any), and return the Run."""
        since = len(self.requests)
        # Files, not pipes: something that outlives the agent may keep them open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            status = self.start(agent, *script, stdout=out, stderr=err, **options).wait(timeout)
            out.seek(0)
            err.seek(0)
            stdout = out.read().decode()
            stderr = err.read().decode(errors="replace")
        assert code in (None, status), (
            f"{agent} exited {status}\n{stdout[-SHOWN_CHARACTERS:]}\n{stderr[-SHOWN_CHARACTERS:]}"
        )
        return Run(agent, status, stdout, stderr, self.sent(agent, since))

    def use(self, agent, *script, flags=(), **options):
        """Run a script that calls acm's tools, with those approved, and return the Run."""
        return self.run(agent, *script, flags=[*APPROVAL.get(agent, ()), *flags], **options)
