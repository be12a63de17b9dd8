"""Each agent's headless output, as in tests/samples."""

import os
import shlex
import time

ID_BYTES = 10
UUID_GROUP_BYTES = (4, 2, 2, 2, 6)
MILLISECONDS = 1000  # in a second


def new_id(prefix):
    return f"{prefix}_{os.urandom(ID_BYTES).hex()}"


def new_uuid():
    """Return text in the form of a UUID, without the module that is slow to import."""
    return "-".join(os.urandom(size).hex() for size in UUID_GROUP_BYTES)


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())


def now_in_milliseconds():
    return int(time.time() * MILLISECONDS)


class Stream:
    """The events of one run. `opening`, `say`, `command`, `edit` and `closing` each return a list.

    SAMPLE names the agent's files in tests/samples, and CHAT_KEY is the key of the chat's id there.
    """

    def __init__(self, chat, cwd):
        self.chat = chat
        self.cwd = cwd

    def opening(self):
        return []


class Codex(Stream):
    """What `codex exec --json` prints."""

    SAMPLE = "exec-{}.jsonl"
    CHAT_KEY = "thread_id"

    def opening(self):
        return [{"type": "thread.started", "thread_id": self.chat}, {"type": "turn.started"}]

    def item(self, kind, **fields):
        return {"type": "item.completed", "item": {"id": new_id("item"), "type": kind, **fields}}

    def say(self, text):
        return [self.item("agent_message", text=text, phase="final_answer")]

    def command(self, line, output, code):
        result = {
            "aggregated_output": output,
            "exit_code": code,
            "status": "failed" if code else "completed",
        }
        command = f"/bin/bash -lc {shlex.quote(line)}"
        return [self.item("command_execution", command=command, **result)]

    def edit(self, path, text):
        changes = [{"path": path, "kind": "add"}]
        return [self.item("file_change", changes=changes, status="completed")]

    def closing(self, said):
        usage = {"input_tokens": 1200, "cached_input_tokens": 0, "output_tokens": 40}
        return [{"type": "turn.completed", "usage": usage}]


class Claude(Stream):
    """What `claude -p` prints as stream-json."""

    SAMPLE = "headless-{}.jsonl"
    CHAT_KEY = "session_id"

    def opening(self):
        init = {"type": "system", "subtype": "init", "cwd": self.cwd, "session_id": self.chat}
        return [init | {"mcp_servers": [], "model": "claude-sonnet-5-6", "permissionMode": "auto"}]

    def message(self, role, block):
        message = {"role": role, "content": [block]}
        return {
            "type": role,
            "message": message,
            "parent_tool_use_id": None,
            "session_id": self.chat,
        }

    def tool(self, name, arguments, content, failed=False):
        """Return the events of a tool's use: the call and its result."""
        use = new_id("toolu")
        call = {"type": "tool_use", "id": use, "name": name, "input": arguments}
        result = {"tool_use_id": use, "type": "tool_result", "content": content, "is_error": failed}
        return [self.message("assistant", call), self.message("user", result)]

    def say(self, text):
        return [self.message("assistant", {"type": "text", "text": text})]

    def command(self, line, output, code):
        content = f"Exit code {code}\n{output}" if code else output
        return self.tool("Bash", {"command": line}, content, failed=bool(code))

    def edit(self, path, text):
        content = f"File created successfully at: {path}"
        return self.tool("Write", {"file_path": path, "content": text}, content)

    def closing(self, said):
        """Return the closing event, whose result is the last thing said."""
        end = {
            "session_id": self.chat,
            "usage": {"input_tokens": 1200, "output_tokens": 40},
            "permission_denials": [],
            "terminal_reason": "completed",
            "is_error": False,
            "subtype": "success",
            "result": said[-1] if said else "",
            "type": "result",
        }
        return [end]


class Cursor(Claude):
    """What `cursor-agent --print` prints as stream-json.

    Its only sample is constructed, and the shape of shellToolCall is a guess too.
    """

    SAMPLE = "print-stream.jsonl"

    def opening(self):
        init = {"type": "system", "subtype": "init", "cwd": self.cwd, "session_id": self.chat}
        return [init | {"model": "Auto", "permissionMode": "default"}]

    def call(self, name, arguments, result):
        """Return the events of a tool's use: its start and its end."""
        call = {"call_id": new_id("tool"), "session_id": self.chat}
        started = {name: {"args": arguments}}
        completed = {name: {"args": arguments} | result}
        return [
            {"type": "tool_call", "subtype": "started", **call, "tool_call": started},
            {"type": "tool_call", "subtype": "completed", **call, "tool_call": completed},
        ]

    def command(self, line, output, code):
        verdict = "failure" if code else "success"
        outcome = {verdict: {"command": line, "exitCode": code, "stdout": output}}
        return self.call("shellToolCall", {"command": line}, {"result": outcome})

    def edit(self, path, text):
        outcome = {"success": {"path": path}}
        return self.call("writeToolCall", {"path": path, "fileText": text}, {"result": outcome})

    def closing(self, said):
        """Return the closing event, whose result is all that was said."""
        end = {"type": "result", "subtype": "success", "is_error": False}
        return [end | {"result": "".join(said), "session_id": self.chat}]


class OpenCode(Stream):
    """What `opencode run --format json` prints."""

    SAMPLE = "run-{}.jsonl"
    CHAT_KEY = "sessionID"

    def event(self, kind, **part):
        part |= {"id": new_id("prt"), "sessionID": self.chat}
        return {
            "type": kind,
            "timestamp": now_in_milliseconds(),
            "sessionID": self.chat,
            "part": part,
        }

    def opening(self):
        return [self.event("step_start", type="step-start")]

    def tool(self, name, arguments, output, metadata):
        """Return the events of a tool's use, of which there is only one."""
        state = {"status": "completed", "input": arguments, "output": output, "metadata": metadata}
        return [self.event("tool_use", type="tool", tool=name, callID=new_id("call"), state=state)]

    def say(self, text):
        return [self.event("text", type="text", text=text)]

    def command(self, line, output, code):
        return self.tool("bash", {"command": line}, output, {"output": output, "exit": code})

    def edit(self, path, text):
        arguments = {"filePath": path, "content": text}
        return self.tool("write", arguments, "Wrote file successfully.", {"filepath": path})

    def closing(self, said):
        tokens = {
            "total": 1240,
            "input": 1200,
            "output": 40,
            "reasoning": 0,
            "cache": {"write": 0, "read": 0},
        }
        return [self.event("step_finish", reason="stop", type="step-finish", tokens=tokens, cost=0)]


class Kilo(OpenCode):
    """What `kilo run --format json` prints: OpenCode's events, so its samples serve."""

    SAMPLE = "../opencode/run-{}.jsonl"


class Gemini(Stream):
    """What Gemini CLI prints as stream-json."""

    SAMPLE = "headless-{}.jsonl"
    CHAT_KEY = "session_id"

    def event(self, kind, **fields):
        return {"type": kind, "timestamp": now(), **fields}

    def opening(self):
        return [self.event("init", session_id=self.chat, model="gemini-2.5-pro")]

    def tool(self, name, arguments, **result):
        """Return the events of a tool's use: the call and its result."""
        call = new_id(name)
        return [
            self.event("tool_use", tool_name=name, tool_id=call, parameters=arguments),
            self.event("tool_result", tool_id=call, status="success", **result),
        ]

    def say(self, text):
        return [self.event("message", role="assistant", content=text, delta=True)]

    def command(self, line, output, code):
        # Its stream has no exit code.
        return self.tool("run_shell_command", {"command": line}, output=output)

    def edit(self, path, text):
        return self.tool("write_file", {"file_path": path, "content": text})

    def closing(self, said):
        stats = {"total_tokens": 1240, "input_tokens": 1200, "output_tokens": 40}
        return [self.event("result", status="success", stats=stats)]


class Copilot(Stream):
    """What `copilot --output-format json` prints."""

    SAMPLE = "headless-{}.jsonl"
    CHAT_KEY = "sessionId"

    def event(self, kind, **data):
        return {"type": kind, "data": data, "id": new_uuid(), "timestamp": now()}

    def tool(self, name, arguments, content, **facts):
        """Return the events of a tool's use: the request, its start and its end."""
        call = new_id("call")
        request = {"toolCallId": call, "name": name, "arguments": arguments}
        return [
            self.event("assistant.message", content="", toolRequests=[request]),
            self.event("tool.execution_start", toolCallId=call, toolName=name, arguments=arguments),
            self.event(
                "tool.execution_complete",
                toolCallId=call,
                **facts,
                success=True,
                result={"content": content},
            ),
        ]

    def say(self, text):
        return [self.event("assistant.message", content=text, toolRequests=[])]

    def command(self, line, output, code):
        content = f"{output}\n<shellId: 0 completed with exit code {code}>"
        return self.tool("bash", {"command": line}, content, shellExecution={"exitCode": code})

    def edit(self, path, text):
        edits = [{"path": path, "kind": "create"}]
        arguments = {"path": path, "file_text": text}
        return self.tool("create", arguments, f"Created file {path}", fileEdits=edits)

    def closing(self, said):
        end = {"type": "result", "timestamp": now(), "sessionId": self.chat}
        return [end | {"exitCode": 0, "usage": {}}]


class Pi(Stream):
    """What `pi -p --mode json` prints."""

    SAMPLE = "headless-{}.jsonl"
    CHAT_KEY = "id"

    def opening(self):
        session = {"type": "session", "version": 3, "id": self.chat, "timestamp": now()}
        return [session | {"cwd": self.cwd}, {"type": "agent_start"}]

    def message(self, role, block, **fields):
        """Return the events of a message: its start and its end."""
        message = {"role": role, "content": [block], **fields, "timestamp": now_in_milliseconds()}
        return [{"type": kind, "message": message} for kind in ("message_start", "message_end")]

    def reply(self, block, reason):
        usage = {"input": 1200, "output": 40, "totalTokens": 1240}
        return self.message("assistant", block, usage=usage, stopReason=reason)

    def tool(self, name, arguments, text, failed=False):
        """Return the events of a tool's use: the call, its start, its end and its result."""
        call = {"toolCallId": new_id("call"), "toolName": name}
        use = {"type": "toolCall", "id": call["toolCallId"], "name": name, "arguments": arguments}
        block = {"type": "text", "text": text}
        ended = {"result": {"content": [block]}, "isError": failed}
        return [
            *self.reply(use, "toolUse"),
            {"type": "tool_execution_start", **call, "args": arguments},
            {"type": "tool_execution_end", **call, **ended},
            *self.message("toolResult", block, **call, isError=failed),
        ]

    def say(self, text):
        return self.reply({"type": "text", "text": text}, "stop")

    def command(self, line, output, code):
        text = f"{output}\n\nCommand exited with code {code}" if code else output
        return self.tool("bash", {"command": line}, text, failed=bool(code))

    def edit(self, path, text):
        return self.tool("write", {"path": path, "content": text}, f"Successfully wrote to {path}")

    def closing(self, said):
        return [{"type": "agent_settled", "aborted": False}]


STREAMS = {
    "codex": Codex,
    "claude": Claude,
    "cursor": Cursor,
    "opencode": OpenCode,
    "gemini": Gemini,
    "copilot": Copilot,
    "kilo": Kilo,
    "pi": Pi,
}
