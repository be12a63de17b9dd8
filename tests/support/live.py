"""Run the rig's real agents headless, and read what their model was sent."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from .sandbox import throwaway_home

HEADLESS = {
    "codex": "codex exec --json --approve-for-me --skip-git-repo-check",
    "claude": "claude -p --permission-mode auto --output-format stream-json --verbose",
    "opencode": "opencode run --format json",
    "gemini": "gemini --skip-trust --approval-mode auto_edit -o stream-json",
    "copilot": "copilot --output-format json --no-ask-user --allow-tool write",
}
# Copilot CLI has no setting that approves tools, so this stands for the user's yes.
APPROVAL = {"copilot": ["--allow-tool", "acm"]}
CHAT_KEYS = ("thread_id", "session_id", "sessionID", "sessionId")


def call(tool, /, **arguments):
    """The script line that calls a tool. A trailing underscore is dropped from an argument's name."""
    named = {name.removesuffix("_"): value for name, value in arguments.items()}
    return f"@call {tool} {json.dumps(named, default=str)}"


def job_from(acm, *args, seconds=400):
    """The one job of a command, once it has ended or needs attention. Real agents can outlast the default wait."""
    (job,) = acm.using(timeout=seconds + 60).json(*args, "--seconds", seconds, code=None)["jobs"]
    return job


def strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from strings(part)


class Run(NamedTuple):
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
        return next(event[key] for event in self.events for key in CHAT_KEYS if key in event)

    @property
    def answer(self):
        """The last thing said. With no @say in the script, that is the last tool result."""
        said = {
            "codex": lambda e: (
                e.get("item", {}).get("type") == "agent_message" and e["item"]["text"]
            ),
            "claude": lambda e: e["type"] == "result" and e.get("result"),
            "opencode": lambda e: e["type"] == "text" and e["part"]["text"],
            "gemini": lambda e: e.get("role") == "assistant" and e["content"],
            "copilot": lambda e: e["type"] == "assistant.message" and e["data"]["content"],
        }[self.agent]
        return next(filter(None, map(said, reversed(self.events))), "")

    @property
    def result(self):
        """The JSON object in `answer`: what acm returned to a script that ends on a call."""
        assert "{" in self.answer, f"no tool result in: {self.answer!r}\n{self.stderr}"
        return json.JSONDecoder().raw_decode(self.answer, self.answer.index("{"))[0]


class Rig:
    def __init__(self, cwd, requests):
        self.cwd, self.requests = cwd, requests

    def sent(self, agent=None, since=0):
        """Every string that the model was sent (by `agent`, from request number `since`), one to a line."""
        bodies = [one["body"] for one in self.requests[since:] if agent in (None, one["agent"])]
        return "\n".join(strings(bodies))

    def start(self, agent, *script, flags=(), resume=None, cwd=None, env=None, **pipes):
        """A running Popen, whose prompt is the lines of `script`."""
        argv = [*HEADLESS[agent].split(), *map(str, flags)]
        argv += (
            [{"codex": "resume", "opencode": "-s"}.get(agent, "--resume"), resume] if resume else []
        )
        argv += ["-"] if agent == "codex" else []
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
        """Run an agent to its end, which must be exit `code` (None: any)."""
        since = len(self.requests)
        # Files, not pipes: something that outlives the agent may keep them open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            status = self.start(agent, *script, stdout=out, stderr=err, **options).wait(timeout)
            out.seek(0)
            err.seek(0)
            run = Run(
                agent,
                status,
                out.read().decode(),
                err.read().decode(errors="replace"),
                self.sent(agent, since),
            )
        assert code in (None, status), (
            f"{agent} exited {status}\n{run.stdout[-3000:]}\n{run.stderr[-3000:]}"
        )
        return run

    def use(self, agent, *script, flags=(), **options):
        """`run`, for a script that calls acm's tools."""
        return self.run(agent, *script, flags=[*APPROVAL.get(agent, ()), *flags], **options)
