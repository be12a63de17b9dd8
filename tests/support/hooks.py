"""Fire the hooks that `acm setup` registered, as each agent does, with that agent's own payload."""

import json
import os
import re
import shlex
import subprocess
import time

from . import settings
from .chats import new_id
from .reading import milliseconds
from .sandbox import throwaway_home

MOMENTS = ("start", "prompt", "edit", "tool", "stop", "compact", "end")
CLAUDES = "SessionStart UserPromptSubmit PreToolUse PostToolUse Stop PreCompact SessionEnd"
EVENTS = {  # each agent's names for the moments. Cursor's prompt hook can tell the model nothing.
    "codex": CLAUDES,
    "claude": CLAUDES,
    "cursor": "sessionStart beforeSubmitPrompt preToolUse postToolUse stop preCompact sessionEnd",
    "gemini": "SessionStart BeforeAgent BeforeTool AfterTool AfterAgent PreCompress SessionEnd",
    "copilot": (
        "sessionStart userPromptSubmitted preToolUse postToolUse agentStop preCompact sessionEnd"
    ),
}
USUAL_FIELDS = {"start": {"source": "startup"}, "prompt": {"prompt": "go on"}}  # by moment
SHOWN_KEYS = ("systemMessage", "message", "terminalSequence")  # of a reply, for the user's eyes
# What stands around the command in a hook's line: "{ COMMAND || exit 1; }" or "COMMAND; exit 0"
AROUND_COMMAND = r"^\{ | \|\| exit 1; \}$|; exit 0$"
LAUNCHING_WORDS = 4  # Python, two options and the launcher
NO_SUCH_COMMAND = 127  # a shell's exit code


def patch(*lines):
    """Return lines as a patch for Codex's apply_patch."""
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch\n"])


class HookedChat:
    """One chat of an agent, in the folder of a Cli, as its hooks see it.

    A moment is one of MOMENTS, or else the agent's own name for an event.
    """

    def __init__(self, acm, agent, id=None, transcript=None):
        self.acm = acm
        self.agent = agent
        self.folder = acm.cwd
        self.id = new_id() if id is None else id
        self.transcript = transcript and str(transcript)
        self.loads = [(throwaway_home(), agent, False)]  # whose settings it reads

    def payload(self, event, fields):
        """Return what this agent gives a hook on stdin, with further fields."""
        if self.agent == "copilot":
            return {
                "sessionId": self.id,
                "timestamp": milliseconds(time.time()),
                "cwd": str(self.folder),
                **fields,
            }
        common = {"transcript_path": self.transcript, "hook_event_name": event, **fields}
        if self.agent == "cursor":
            return {"conversation_id": self.id, "workspace_roots": [str(self.folder)], **common}
        stamp = {"timestamp": "2026-12-25T10:45:00.000Z"} if self.agent == "gemini" else {}
        return {"session_id": self.id, "cwd": str(self.folder), **common, **stamp}

    def event(self, moment):
        """Return this agent's name for a moment."""
        return dict(zip(MOMENTS, EVENTS[self.agent].split())).get(moment, moment)

    def run(self, line, data):
        """Run a hook's shell line. If it is the usual one and acm is warm, a fork stands in."""
        cwd = os.environ["HOME"] if self.agent == "cursor" else self.folder
        acm = self.acm.using(cwd=cwd)
        words = shlex.split(re.sub(AROUND_COMMAND, "", line))
        if acm.is_warm() and settings.script_of(words) == acm.script:
            return acm.execute(words[LAUNCHING_WORDS:], data)
        options = {"cwd": cwd, "env": acm.environment(), "capture_output": True, "timeout": 60}
        return subprocess.run(["sh", "-c", line], input=data, **options)

    def hooks_for(self, event):
        """Yield (matcher, shell line) for each hook of an event, in all the settings it loads."""
        for source in self.loads:
            for name, hooks in settings.hooks(*source).items():
                if name.lower() == event.lower():
                    yield from hooks

    def fire(self, moment, aliases=(), stdin=None, **fields):
        """Return the replies of the hooks that match.

        None may exit with a code that the agent would read as a refusal.
        """
        event = self.event(moment)
        lines = []
        for matcher, line in self.hooks_for(event):
            if not matcher or any(re.fullmatch(matcher, alias) for alias in aliases):
                lines.append(line)
        data = json.dumps(self.payload(event, fields)).encode() if stdin is None else stdin
        self.runs = [self.run(line, data) for line in lines]
        harmless = (0, 1, NO_SUCH_COMMAND) if self.agent == "cursor" else (0,)
        assert [run for run in self.runs if run.returncode not in harmless] == []
        replies = []
        for run in self.runs:
            replies += [json.loads(line) for line in run.stdout.splitlines()]
        return replies

    def told(self, moment="start", **fields):
        """Return what is added to the model's context. `shown` is then what the user sees."""
        usual = USUAL_FIELDS.get(moment, {})
        replies = self.fire(moment, **usual | fields)
        assert self.runs
        assert [run.stderr for run in self.runs if run.stderr] == []
        self.shown = ""
        for reply in replies:
            self.shown += "".join(reply.get(key, "") for key in SHOWN_KEYS)
        if self.agent in ("cursor", "copilot"):
            key = "additional_context" if self.agent == "cursor" else "additionalContext"
            return "".join(reply.get(key, "") for reply in replies)
        outputs = [
            reply["hookSpecificOutput"] for reply in replies if "hookSpecificOutput" in reply
        ]
        assert all(output["hookEventName"] == self.event(moment) for output in outputs)
        return "".join(output["additionalContext"] for output in outputs)

    def tool_fields(self, tool, arguments):
        """Return the fields of a payload that tell of a tool's call."""
        if self.agent == "copilot":
            return {"toolName": tool, "toolArgs": arguments}
        return {"tool_name": tool, "tool_input": arguments}

    def refusal(self, tool, arguments):
        """Return why a tool's call is refused, or "" if it may go ahead."""
        replies = self.fire("edit", [tool], **self.tool_fields(tool, arguments))
        verdict, reason = {
            "cursor": ("permission", "agent_message"),
            "gemini": ("decision", "reason"),
        }.get(self.agent, ("permissionDecision", "permissionDecisionReason"))
        if self.agent in ("codex", "claude"):
            replies = [one["hookSpecificOutput"] for one in replies]
        if self.agent == "cursor":  # it takes no answer for a refusal
            assert all(run.stdout or run.returncode for run in self.runs)
            replies = [one for one in replies if one != {"permission": "allow"}]
        assert all(one[verdict] == "deny" for one in replies)  # an "allow" would grant a permission
        return "".join(one[reason] for one in replies)

    def edit(self, name):
        """Return why an edit of a file is refused, or ""."""
        return self.refusal(*self.edit_call(name))

    def edited(self, name, **fields):
        """Return what the chat is told after an edit of a file. The file is not touched."""
        return self.told("tool", **self.tool_fields(*self.edit_call(name)), **fields)

    def edit_call(self, name):
        """Return the tool with which this agent edits a file, and its arguments."""
        path = str(self.folder / name)
        return {
            "codex": (
                "apply_patch",
                {"command": patch(f"*** Update File: {name}", "@@", "-a", "+b")},
            ),
            "claude": ("Edit", {"file_path": path, "old_string": "a", "new_string": "b"}),
            "cursor": ("Write", {"path": path, "contents": "b"}),
            "gemini": ("write_file", {"file_path": name, "content": "b"}),
            "copilot": ("edit", {"path": path, "old_str": "a", "new_str": "b"}),
        }[self.agent]
