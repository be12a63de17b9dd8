"""Write Claude Code and Codex transcripts, with the records and key order of tests/samples.

A turn is {"user", "assistant"?, "actions"?, "at"?}, and an action one of:

    {"run": COMMAND, "output"?: TEXT, "exit"?: CODE, "folder"?: PATH}    the last only for Codex
    {"edit": PATH, "failed"?: True}    relative to the chat's folder; the file is not touched
    {"plan": [[TEXT, "completed" | "pending"], ...]}
    {"call": TOOL, "arguments"?: {}, "output"?: TEXT}    one of acm's own tools
    {"say": TEXT}                      commentary in the middle of the turn
    {"propose": PLAN}                  Claude's user approves it; Codex records no verdict

A ClaudeChat is one that a person opened. A HeadlessClaudeChat, and either Codex form, is one that
a program opened.

Turns may be a generator: they are written one at a time.
"""

import json
import os
import time
import uuid
from datetime import datetime, timezone
from pathlib import Path

from .samples import claude_slug
from .sandbox import throwaway_home

ENDINGS = ("done", "limit", "interrupted", "unfinished")
FILLER = "You are a coding agent. Follow the instructions below. "
FILLER_REPEATS = 360  # for a first line of 20 KB
MINUTE = 60
HOUR = 3600
MILLISECONDS = 1000  # in a second
TICK_SECONDS = 0.01  # from one record to the next


def new_id():
    return str(uuid.uuid4())


def random_hex(digits):
    """Return up to 32 hexadecimal digits, for an id or a name."""
    return uuid.uuid4().hex[:digits]


def iso(seconds):
    """Return epoch seconds as the agents write a time: UTC, to the millisecond."""
    moment = datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Chat:
    """A transcript at `path`, for the chat `id`.

    It starts at `at`, in epoch seconds, by default an hour ago. A subclass has `locate` for the
    path, and gives the records for the `opening`, a `turn` and each kind of action.
    """

    def __init__(self, folder, turns, ending="done", *, id=None, at=None, branch="main", home=None):
        self.folder = Path(folder)
        self.id = id or new_id()
        self.branch = branch
        self.clock = time.time() - HOUR if at is None else at
        self.path = self.locate(Path(home or throwaway_home()))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(b"")
        self.append(self.opening())
        self.add(turns, ending)

    def add(self, turns, ending="done"):
        """Append more turns. `ending` is that of the last; the others end well."""
        assert ending in ENDINGS, ending
        turns = iter(turns)
        turn = next(turns, None)
        while turn is not None:
            following = next(turns, None)
            self.clock = turn.get("at", self.clock)
            self.append(self.turn(turn, "done" if following else ending))
            turn = following

    def append(self, records):
        """Write records at the end of the file, and date the file by the chat's clock."""
        # backslashreplace writes half an emoji as the agents do, as an escape.
        with self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            for record in records:
                file.write(json.dumps(record, ensure_ascii=False, separators=(",", ":")) + "\n")
        os.utime(self.path, (self.clock, self.clock))

    def tick(self):
        """Move the clock on a little, and return its time as text."""
        self.clock += TICK_SECONDS
        return iso(self.clock)

    def actions(self, turn):
        """Yield the records of a turn's actions, each from the method named after its kind."""
        for action in turn.get("actions", ()):
            (kind,) = {"run", "edit", "plan", "call", "say", "propose"} & action.keys()
            yield from getattr(self, kind)(action)


class ClaudeChat(Chat):
    """What Claude Code writes when a person uses it."""

    LAST_PROMPT_LENGTH = 200
    LIMIT_SECONDS = 5 * HOUR

    def locate(self, home):
        return home / ".claude/projects" / claude_slug(self.folder) / f"{self.id}.jsonl"

    def opening(self):
        """Start the account of ids and tasks, and yield the first record."""
        self.leaf = None  # the id of the latest record
        self.prompt = None  # the id of the latest prompt
        self.tasks = {}  # text: (number, status)
        self.made = 0  # tasks so far
        yield {"type": "mode", "mode": "normal", "sessionId": self.id}

    def record(self, head, **tail):
        """Return a record that is chained to the one before it."""
        parent = self.leaf
        self.leaf = new_id()
        return {
            "parentUuid": parent,
            "isSidechain": False,
            **head,
            "uuid": self.leaf,
            "timestamp": self.tick(),
            **tail,
            "userType": "external",
            "entrypoint": "cli",
            "cwd": str(self.folder),
            "sessionId": self.id,
            "version": "2.1.358",
            "gitBranch": self.branch,
        }

    def user(self, content, **tail):
        """Return the record of a message in the user's place: a prompt or a tool's result."""
        message = {"role": "user", "content": content}
        return self.record({"promptId": self.prompt, "type": "user", "message": message}, **tail)

    def assistant(self, block, stop):
        """Return the record of one block of a reply. `stop` is why the model stopped."""
        message = {
            "id": f"msg_{random_hex(digits=24)}",
            "type": "message",
            "role": "assistant",
            "model": "claude-sonnet-5-6",
            "usage": {"input_tokens": 100, "output_tokens": 20},
            "content": [block],
            "stop_reason": stop,
            "stop_details": None,
        }
        request = f"req_{random_hex(digits=24)}"
        return self.record({"message": message, "requestId": request, "type": "assistant"})

    def tool(self, name, arguments, content, details, failed=False):
        """Yield the two records of a tool's use: the call and its result."""
        use = f"toolu_{random_hex(digits=20)}"
        call = {"type": "tool_use", "id": use, "name": name, "input": arguments}
        yield self.assistant(call, "tool_use")
        block = {"tool_use_id": use, "type": "tool_result", "content": content}
        if failed:
            block = {
                "type": "tool_result",
                "content": content,
                "is_error": True,
                "tool_use_id": use,
            }
            details = f"Error: {content}"
        yield self.user([block], toolUseResult=details, sourceToolAssistantUUID=self.leaf)

    def run(self, action):
        """Return the records of a shell command."""
        output = action.get("output", "")
        code = action.get("exit", 0)
        details = {"stdout": output, "stderr": "", "interrupted": False, "isImage": False}
        content = f"Exit code {code}\n{output}" if code else output
        return self.tool("Bash", {"command": action["run"]}, content, details, failed=bool(code))

    def edit(self, action):
        """Return the records of an edit, which may have failed."""
        path = str(self.folder / action["edit"])
        failed = action.get("failed", False)
        arguments = {
            "replace_all": False,
            "file_path": path,
            "old_string": "old",
            "new_string": "new",
        }
        if failed:
            content = "String to replace not found."
        else:
            content = f"The file {path} has been updated successfully."
        details = {"filePath": path, "oldString": "old", "newString": "new"}
        return self.tool("Edit", arguments, content, details, failed)

    def plan(self, action):
        """Yield the calls that create, update and delete tasks until they match the plan."""
        wanted = dict(action["plan"])
        for text in wanted:
            if text in self.tasks:
                continue
            self.made += 1
            self.tasks[text] = (str(self.made), "pending")
            task = {"subject": text, "description": text}
            content = f"Task #{self.made} created successfully: {text}"
            details = {"task": {"id": str(self.made), **task}}
            yield from self.tool("TaskCreate", task, content, details)
        for text, (number, before) in self.tasks.items():
            status = wanted.get(text, "deleted")
            if status == before:
                continue
            arguments = {"taskId": number, "status": status}
            change = {"from": before, "to": status}
            details = {"success": True, "taskId": number, "statusChange": change}
            yield from self.tool("TaskUpdate", arguments, f"Updated task #{number} status", details)
        self.tasks = {text: (self.tasks[text][0], status) for text, status in wanted.items()}

    def call(self, action):
        """Return the records of a call to one of acm's tools."""
        content = [{"type": "text", "text": action.get("output", "{}")}]
        arguments = action.get("arguments", {})
        return self.tool(f"mcp__acm__{action['call']}", arguments, content, content)

    def say(self, action):
        yield self.assistant({"type": "text", "text": action["say"]}, "tool_use")

    def propose(self, action):
        plan = {"plan": action["propose"]}
        content = "User has approved your plan. You can now start coding."
        return self.tool("ExitPlanMode", plan, content, plan)

    def turn(self, turn, ending):
        """Yield the records of a turn that ends in one of the ENDINGS."""
        self.prompt = new_id()
        yield self.user(
            turn["user"], permissionMode="auto", origin={"kind": "human"}, promptSource="typed"
        )
        yield from self.actions(turn)
        if "assistant" in turn or ending == "done":
            text = {"type": "text", "text": turn.get("assistant", "Done.")}
            yield self.assistant(text, "end_turn" if ending == "done" else "tool_use")
        if ending == "limit":
            yield self.limit()
        if ending == "interrupted":
            notice = {"type": "text", "text": "[Request interrupted by user]"}
            yield self.user([notice], interruptedMessageId="msg_0")
        yield {
            "type": "last-prompt",
            "lastPrompt": turn["user"][: self.LAST_PROMPT_LENGTH],
            "leafUuid": self.leaf,
            "sessionId": self.id,
        }

    def limit(self):
        """Return the record that says the usage limit is reached, until `resets`."""
        self.resets = int(self.clock) + self.LIMIT_SECONDS
        text = {"type": "text", "text": "You've hit your 5-hour limit · resets 1pm (UTC)"}
        message = {
            "id": new_id(),
            "model": "<synthetic>",
            "role": "assistant",
            "stop_reason": "stop_sequence",
        }
        return self.record(
            {"type": "assistant"},
            message=message | {"type": "message", "content": [text]},
            apiError="usage_limit_reached",
            quotaLimits={
                "status": "rejected",
                "resetsAt": self.resets,
                "rateLimitType": "five_hour",
            },
            error="rate_limit",
            isApiErrorMessage=True,
            apiErrorStatus=429,
        )


class HeadlessClaudeChat(ClaudeChat):
    """What `claude -p` writes."""

    def record(self, head, **tail):
        return super().record(head, **tail) | {"entrypoint": "sdk-cli"}


class CodexChat(Chat):
    """The paginated layout, in code mode.

    Like the real thing, it has a 20 KB first line, and says everything twice: as a response item
    and as an event.
    """

    VERSION = "0.177.3"
    LIMIT = (
        "You’ve hit your usage limit. Upgrade to Pro (https://chatgpt.com/explore/pro), visit "
        "https://chatgpt.com/settings/usage to purchase more credits "
        "or try again at Jan 1st, 2030 12:00 AM."
    )
    ordinal = -1

    def locate(self, home):
        name = time.strftime("%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S", time.gmtime(self.clock))
        return home / f".codex/sessions/{name}-{self.id}.jsonl"

    def record(self, kind, payload):
        """Return a record with the next time and the next number."""
        self.ordinal += 1
        return {"timestamp": self.tick(), "ordinal": self.ordinal, "type": kind, "payload": payload}

    def event(self, kind, **fields):
        return self.record("event_msg", {"type": kind, **fields})

    def response(self, kind, **fields):
        return self.record("response_item", {"type": kind, **fields})

    def item(self, kind, **fields):
        """Return the event that says an item of this turn is complete."""
        item = {"type": kind, "id": new_id(), **fields}
        return self.event("item_completed", thread_id=self.id, turn_id=self.turn_id, item=item)

    def meta(self):
        """Return what the first line says about the chat."""
        commit = "802e96511d15fd2df7d8b1afad5760e8a969e216"
        return {
            "session_id": self.id,
            "id": self.id,
            "timestamp": iso(self.clock),
            "cwd": str(self.folder),
            "originator": "codex_exec",
            "cli_version": self.VERSION,
            "source": "exec",
            "thread_source": "user",
            "model_provider": "rig",
            "base_instructions": {"text": FILLER * FILLER_REPEATS},
            "history_mode": "paginated",
            "git": {"commit_hash": commit, "branch": self.branch},
        }

    def opening(self):
        """Yield the first line, and what Codex says of the environment in the user's place."""
        yield self.record("session_meta", self.meta())
        injected = (
            "<environment_context>\n"
            f"  <cwd>{self.folder}</cwd>\n"
            "  <shell>bash</shell>\n"
            "</environment_context>"
        )
        content = [{"type": "input_text", "text": injected}]
        yield self.response("message", role="user", content=content)

    def asked(self, text):
        content = [{"type": "text", "text": text, "text_elements": []}]
        return self.item("UserMessage", content=content)

    def answered(self, text, phase):
        return self.item("AgentMessage", content=[{"type": "Text", "text": text}], phase=phase)

    def tool(self, name, arguments, output, kind=None, /, **fields):
        """Yield a tool's call, an item with `fields` if it has a `kind`, and its output."""
        call = f"call_{random_hex(digits=12)}"
        given = json.dumps(arguments, ensure_ascii=False)
        code = f"const r = await tools.{name}({given});\ntext(r?.output ?? r);"
        yield self.response("custom_tool_call", call_id=call, name="exec", input=code)
        if kind:
            yield self.item(kind, **fields)
        parts = ("Script completed\nWall time 0.0 seconds\nOutput:\n", output)
        parts = [{"type": "input_text", "text": text} for text in parts]
        yield self.response("custom_tool_call_output", call_id=call, output=parts)

    def run(self, action):
        """Return the records of a shell command."""
        output = action.get("output", "")
        code = action.get("exit", 0)
        item = {
            "command": ["/bin/bash", "-lc", action["run"]],
            "cwd": (self.folder / action.get("folder", "")).as_uri(),
            "source": "unified_exec_startup",
            "status": "failed" if code else "completed",
            "aggregated_output": output,
            "exit_code": code,
        }
        return self.tool("exec_command", {"cmd": action["run"]}, output, "CommandExecution", **item)

    @staticmethod
    def patch(action):
        """Return the patch for an edit, and what applying it prints."""
        path = action["edit"]
        if action.get("failed"):
            output = f"apply_patch verification failed: {path}"
        else:
            output = f"Success. Updated the following files:\nM {path}\n"
        return f"*** Begin Patch\n*** Update File: {path}\n@@\n-old\n+new\n*** End Patch\n", output

    def edit(self, action):
        """Return the records of an edit, which may have failed."""
        change = {"type": "update", "unified_diff": "@@\n-old\n+new\n"}
        changes = {str(self.folder / action["edit"]): change}
        status = "failed" if action.get("failed") else "completed"
        patch, output = self.patch(action)
        return self.tool("apply_patch", patch, output, "FileChange", changes=changes, status=status)

    def plan(self, action):
        steps = [{"step": text, "status": status} for text, status in action["plan"]]
        return self.tool("update_plan", {"plan": steps}, "Plan updated")

    def call(self, action):
        """Return the records of a call to one of acm's tools."""
        arguments = action.get("arguments", {})
        output = action.get("output", "{}")
        item = {
            "server": "acm",
            "tool": action["call"],
            "arguments": arguments,
            "status": "completed",
            "result": {"content": [{"type": "text", "text": output}]},
        }
        return self.tool(f"mcp__acm__{action['call']}", arguments, output, "McpToolCall", **item)

    def say(self, action):
        yield self.answered(action["say"], "commentary")

    def propose(self, action):
        yield self.item("Plan", text=action["propose"])

    def turn(self, turn, ending):
        """Yield the records of a turn that ends in one of the ENDINGS."""
        self.turn_id = new_id()
        text = turn.get("assistant", "Done.")
        yield self.event("task_started", turn_id=self.turn_id, started_at=int(self.clock))
        content = [{"type": "input_text", "text": turn["user"]}]
        yield self.response("message", role="user", content=content)
        yield self.asked(turn["user"])
        yield from self.actions(turn)
        if "assistant" in turn or ending == "done":
            phase = "final_answer" if ending == "done" else "commentary"
            yield self.answered(text, phase)
            content = [{"type": "output_text", "text": text}]
            yield self.response("message", role="assistant", content=content, phase=phase)
        if ending == "done":
            yield self.event("task_complete", turn_id=self.turn_id, last_agent_message=text)
        if ending == "limit":
            error = {"message": self.LIMIT, "codex_error_info": "usage_limit_exceeded"}
            yield self.event(
                "task_complete", turn_id=self.turn_id, last_agent_message=None, error=error
            )
        if ending == "interrupted":
            yield self.event("turn_aborted", turn_id=self.turn_id, reason="interrupted")


class LegacyCodexChat(CodexChat):
    """The layout without `history_mode`.

    Its limit has the error that later versions write in such a file.
    """

    VERSION = "0.120.0"

    def record(self, kind, payload):
        return {"timestamp": self.tick(), "type": kind, "payload": payload}

    def meta(self):
        newer = ("session_id", "thread_source", "history_mode")
        return {key: value for key, value in super().meta().items() if key not in newer}

    def asked(self, text):
        return self.event(
            "user_message", message=text, images=[], local_images=[], text_elements=[]
        )

    def answered(self, text, phase):
        return self.event("agent_message", message=text, phase=phase, memory_citation=None)

    def tool(self, name, arguments, output, kind=None, /, **fields):
        """Yield a tool's call and its output, into which go the `fields` that tell how it went."""
        call = f"call_{random_hex(digits=12)}"
        if name == "apply_patch":
            yield self.response("custom_tool_call", call_id=call, name=name, input=arguments)
            if fields["status"] == "completed":
                result = {"output": output, "metadata": {"exit_code": 0}}
                output = json.dumps(result, separators=(",", ":"))
            yield self.response("custom_tool_call_output", call_id=call, output=output)
            return
        if name == "exec_command":
            output = (
                "Wall time: 0.0000 seconds\n"
                f"Process exited with code {fields['exit_code']}\n"
                f"Output:\n{output}"
            )
        given = json.dumps(arguments, ensure_ascii=False)
        yield self.response("function_call", name=name, arguments=given, call_id=call)
        yield self.response("function_call_output", call_id=call, output=output)


FORMS = {"claude": ClaudeChat, "codex": CodexChat, "codex-legacy": LegacyCodexChat}
