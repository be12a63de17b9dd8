"""Each agent's headless output, as in tests/samples: the events for opening, speech, a command, an edit, closing."""

import shlex
import time
import uuid


def new_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:20]}"


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())


class Stream:
    def __init__(self, chat, cwd):
        self.chat, self.cwd = chat, cwd

    def opening(self):
        return []


class Codex(Stream):
    SAMPLE, CHAT_KEY = "exec-{}.jsonl", "thread_id"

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
        return [
            self.item("command_execution", command=f"/bin/bash -lc {shlex.quote(line)}", **result)
        ]

    def edit(self, path, text):
        return [
            self.item("file_change", changes=[{"path": path, "kind": "add"}], status="completed")
        ]

    def closing(self, said):
        usage = {"input_tokens": 1200, "cached_input_tokens": 0, "output_tokens": 40}
        return [{"type": "turn.completed", "usage": usage}]


class Claude(Stream):
    SAMPLE, CHAT_KEY = "headless-{}.jsonl", "session_id"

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
        use = new_id("toolu")
        return [
            self.message(
                "assistant", {"type": "tool_use", "id": use, "name": name, "input": arguments}
            ),
            self.message(
                "user",
                {"tool_use_id": use, "type": "tool_result", "content": content, "is_error": failed},
            ),
        ]

    def say(self, text):
        return [self.message("assistant", {"type": "text", "text": text})]

    def command(self, line, output, code):
        return self.tool(
            "Bash", {"command": line}, f"Exit code {code}\n{output}" if code else output, bool(code)
        )

    def edit(self, path, text):
        return self.tool(
            "Write", {"file_path": path, "content": text}, f"File created successfully at: {path}"
        )

    def closing(self, said):
        end = {
            "session_id": self.chat,
            "usage": {"input_tokens": 1200, "output_tokens": 40},
            "permission_denials": [],
        }
        end |= {"terminal_reason": "completed", "is_error": False, "subtype": "success"}
        return [end | {"result": "".join(said[-1:]), "type": "result"}]


class Cursor(Claude):
    SAMPLE = "print-stream.jsonl"  # constructed, and the only one; the shape of shellToolCall is a guess too

    def opening(self):
        init = {"type": "system", "subtype": "init", "cwd": self.cwd, "session_id": self.chat}
        return [init | {"model": "Auto", "permissionMode": "default"}]

    def call(self, name, arguments, result):
        call = {"call_id": new_id("tool"), "session_id": self.chat}
        return [
            {
                "type": "tool_call",
                "subtype": "started",
                **call,
                "tool_call": {name: {"args": arguments}},
            },
            {
                "type": "tool_call",
                "subtype": "completed",
                **call,
                "tool_call": {name: {"args": arguments} | result},
            },
        ]

    def command(self, line, output, code):
        outcome = {
            "failure" if code else "success": {"command": line, "exitCode": code, "stdout": output}
        }
        return self.call("shellToolCall", {"command": line}, {"result": outcome})

    def edit(self, path, text):
        return self.call(
            "writeToolCall",
            {"path": path, "fileText": text},
            {"result": {"success": {"path": path}}},
        )

    def closing(self, said):
        end = {"type": "result", "subtype": "success", "is_error": False}
        return [end | {"result": "".join(said), "session_id": self.chat}]


class OpenCode(Stream):
    SAMPLE, CHAT_KEY = "run-{}.jsonl", "sessionID"

    def event(self, kind, **part):
        part |= {"id": new_id("prt"), "sessionID": self.chat}
        return {
            "type": kind,
            "timestamp": int(time.time() * 1000),
            "sessionID": self.chat,
            "part": part,
        }

    def opening(self):
        return [self.event("step_start", type="step-start")]

    def tool(self, name, arguments, output, metadata):
        state = {"status": "completed", "input": arguments, "output": output, "metadata": metadata}
        return [self.event("tool_use", type="tool", tool=name, callID=new_id("call"), state=state)]

    def say(self, text):
        return [self.event("text", type="text", text=text)]

    def command(self, line, output, code):
        return self.tool("bash", {"command": line}, output, {"output": output, "exit": code})

    def edit(self, path, text):
        return self.tool(
            "write",
            {"filePath": path, "content": text},
            "Wrote file successfully.",
            {"filepath": path},
        )

    def closing(self, said):
        tokens = {
            "total": 1240,
            "input": 1200,
            "output": 40,
            "reasoning": 0,
            "cache": {"write": 0, "read": 0},
        }
        return [self.event("step_finish", reason="stop", type="step-finish", tokens=tokens, cost=0)]


class Gemini(Stream):
    SAMPLE, CHAT_KEY = "headless-{}.jsonl", "session_id"

    def event(self, kind, **fields):
        return {"type": kind, "timestamp": now(), **fields}

    def opening(self):
        return [self.event("init", session_id=self.chat, model="gemini-2.5-pro")]

    def tool(self, name, arguments, **result):
        call = new_id(name)
        return [
            self.event("tool_use", tool_name=name, tool_id=call, parameters=arguments),
            self.event("tool_result", tool_id=call, status="success", **result),
        ]

    def say(self, text):
        return [self.event("message", role="assistant", content=text, delta=True)]

    def command(self, line, output, code):
        return self.tool(
            "run_shell_command", {"command": line}, output=output
        )  # its stream has no exit code

    def edit(self, path, text):
        return self.tool("write_file", {"file_path": path, "content": text})

    def closing(self, said):
        stats = {"total_tokens": 1240, "input_tokens": 1200, "output_tokens": 40}
        return [self.event("result", status="success", stats=stats)]


class Copilot(Stream):
    SAMPLE, CHAT_KEY = "headless-{}.jsonl", "sessionId"

    def event(self, kind, **data):
        return {"type": kind, "data": data, "id": str(uuid.uuid4()), "timestamp": now()}

    def tool(self, name, arguments, content, **facts):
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
        return self.tool(
            "create", {"path": path, "file_text": text}, f"Created file {path}", fileEdits=edits
        )

    def closing(self, said):
        return [
            {
                "type": "result",
                "timestamp": now(),
                "sessionId": self.chat,
                "exitCode": 0,
                "usage": {},
            }
        ]


STREAMS = {
    stream.__name__.lower(): stream for stream in (Codex, Claude, Cursor, OpenCode, Gemini, Copilot)
}
