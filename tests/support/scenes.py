"""Play the same scene in any agent, and have it recorded as that agent records it.

    chat = scene("gemini", project)       # the user has said ASK, and the turn is open
    chat.edit("a.md")                     # relative to the chat's folder; the file is not touched
    chat.refuse_command("rm x", "Keep it.")
    chat.propose("1. Pack", approved=True)
    helper = chat.send_off("Find a hotel")
    helper.edit("hotels.md")
    chat.hear_back(helper, "Found one.")
    chat.say("Done.")                     # ends the turn; `ask` opens the next

`mark` returns a place in the chat, and `rewind` takes the chat back to it.

Each step is on disk when it returns. An agent lacks the steps that it does not record.
"""

import json
import time

from .chats import (
    HOUR,
    MILLISECONDS,
    ClaudeChat,
    CodexChat,
    LegacyCodexChat,
    iso,
    new_id,
    random_hex,
)
from .reading import (
    OpenCodeStore,
    copilot_chat,
    cursor_chat,
    cursor_reply,
    cursor_user,
    database,
    gemini_chat,
    jsonl,
    move,
    opencode_tool,
)
from .repos import write
from .samples import cursor_slug
from .sandbox import throwaway_home

ASK = "Arrange the trip."
ASKED = f"user: {ASK}"


def amend_first_line(chat, **keys):
    """Change what a Codex file says about itself."""
    first, _, rest = chat.path.read_bytes().partition(b"\n")
    record = json.loads(first)
    record["payload"] |= keys
    write(chat.path, jsonl([record]) + rest)


class Clock:
    """The time of a chat and its sub-agents, whose steps are a second apart and in order."""

    def __init__(self):
        self.now = time.time() - HOUR

    def tick(self):
        self.now += 1
        return self.now


class FileScene:
    """A scene on top of one of support.chats, which is `.chat`."""

    def __init__(self, folder, clock):
        self.folder = folder
        self.clock = clock
        self.chat = self.FORM(folder, [], at=clock.tick())
        self.id = self.chat.id

    def play(self, records):
        """Append records to the chat, all with the time of the next step."""
        self.chat.clock = self.clock.tick()
        self.chat.append(one | {"timestamp": iso(self.chat.clock)} for one in records)

    def add(self, *records):
        self.play(records)

    def ask(self, words):
        self.play(self.chat.turn({"user": words}, "unfinished"))

    def edit(self, path):
        self.play(self.chat.edit({"edit": path}))

    def run(self, command, output, exit=0):
        self.play(self.chat.run({"run": command, "output": output, "exit": exit}))


class ClaudeScene(FileScene):
    """A scene in Claude Code."""

    FORM = ClaudeChat
    REFUSAL = "The user doesn't want to proceed with this tool use. The tool use was rejected. "

    def say(self, words):
        self.add(self.chat.assistant({"type": "text", "text": words}, "end_turn"))

    def inject(self, content, **keys):
        """Add a row in the user's place that does not say who wrote it, unless `keys` do."""
        self.add(self.chat.user(content, **keys))

    def queue(self, operation, words=None):
        """Record an operation on the queue of what the user types during a turn."""
        row = {"type": "queue-operation", "operation": operation, "sessionId": self.id}
        if words:
            row["content"] = words
        self.add(row)

    def deliver(self, words, **keys):
        """Let a queued message reach the model in the middle of a turn."""
        queued = {"type": "queued_command", "prompt": words, "commandMode": "prompt", **keys}
        self.add(self.chat.record({"attachment": queued, "type": "attachment"}))

    def use(self, tool, arguments, output, details=None):
        self.play(self.chat.tool(tool, arguments, output, details or {}))

    def refuse(self, tool, arguments, words):
        call, result = self.chat.tool(tool, arguments, self.refusal(words), None, failed=True)
        self.add(call, result | self.marks_of_refusal(words))

    def refusal(self, words):
        """Return what the model is told when the user refuses, with these words or none."""
        if words:
            return f"{self.REFUSAL}To tell you how to proceed, the user said:\n{words}"
        advice = "STOP what you are doing and wait for the user to tell you how to proceed."
        return self.REFUSAL + advice

    def marks_of_refusal(self, words):
        """Return the keys that mark a tool's result as a refusal."""
        marks = {"toolDenialKind": "user-rejected"}
        if words:
            marks |= {"userFeedback": words, "feedbackTyped": True}
        return marks

    def refuse_command(self, command, words=""):
        self.refuse("Bash", {"command": command}, words)

    def refuse_edit(self, path, words=""):
        self.refuse("Write", {"file_path": f"{self.folder}/{path}", "content": "new"}, words)

    def refuse_reading(self, path, words=""):
        self.refuse("Read", {"file_path": f"{self.folder}/{path}"}, words)

    def propose(self, plan, approved, words=""):
        """Write a plan's file, and record the user's verdict on it."""
        path = f"{throwaway_home()}/.claude/plans/calm-sea.md"
        self.use("Write", {"file_path": path, "content": plan}, "Created")
        if approved:
            self.use("ExitPlanMode", {"plan": plan}, "User has approved your plan.", {"plan": plan})
        else:
            self.refuse("ExitPlanMode", {"plan": plan}, words)

    def open_issue(self, title, output):
        self.use("mcp__tracker__create_issue", {"title": title}, [{"type": "text", "text": output}])

    def send_off(self, errand):
        """Start a sub-agent on an errand, and return its scene."""
        helper = ClaudeHelper(self)
        details = {"status": "completed", "agentId": helper.id}
        call, helper.result = self.chat.tool("Agent", {"prompt": errand}, "", details)
        self.chat.leaf = call["uuid"]
        self.add(call)
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        """End a sub-agent's turn, and record its report as the result of the call."""
        helper.say(report)
        texts = (report, f"agentId: {helper.id} (for resuming)")
        blocks = [{"type": "text", "text": text} for text in texts]
        (result,) = helper.result["message"]["content"]
        self.inject([result | {"content": blocks}], toolUseResult=helper.result["toolUseResult"])

    def mark(self):
        return self.chat.leaf

    def rewind(self, mark):
        self.chat.leaf = mark


class OlderClaudeScene(ClaudeScene):
    """A scene in an older Claude Code, where a refusal is known only by its text."""

    def marks_of_refusal(self, words):
        return {}


class ClaudeHelper(ClaudeScene):
    """A sub-agent of Claude Code, with a file of its own under its parent's name."""

    def __init__(self, parent):
        super().__init__(parent.folder, parent.clock)
        self.parent = parent
        path = parent.chat.path.with_suffix("") / f"subagents/agent-{self.id}.jsonl"
        self.chat.path = move(self.chat.path, path)

    def play(self, records):
        marks = {"isSidechain": True, "agentId": self.id, "sessionId": self.parent.id}
        super().play(one | marks for one in records)


class CodexScene(FileScene):
    """A scene in Codex. A sub-agent is a chat of its own that names its parent."""

    FORM = CodexChat

    def __init__(self, folder, clock):
        super().__init__(folder, clock)
        self.chat.turn_id = new_id()  # a goal opens a turn without a prompt
        self.root = self.id

    def say(self, words):
        self.add(
            self.chat.answered(words, "final_answer"),
            self.chat.event("task_complete", last_agent_message=words),
        )

    def use(self, tool, arguments, output):
        call = new_id()
        given = json.dumps(arguments)
        self.add(
            self.chat.response("function_call", name=tool, arguments=given, call_id=call),
            self.chat.response("function_call_output", call_id=call, output=output),
        )

    def refuse_command(self, command):
        words = ["/bin/bash", "-lc", command]
        self.add(self.chat.item("CommandExecution", command=words, status="declined", exit_code=-1))

    def refuse_edit(self, path):
        changes = {f"{self.folder}/{path}": {"type": "add"}}
        self.add(self.chat.item("FileChange", changes=changes, status="declined"))

    def offer(self, plan):
        """End the turn on a plan. The verdict is the user's next prompt."""
        self.add(
            self.chat.item("Plan", text=plan),
            self.chat.event("task_complete", last_agent_message=None),
        )

    def set_goal(self, objective, used=0, **keys):
        goal = {"threadId": self.id, "objective": objective, "status": "active", "tokensUsed": used}
        self.add(self.chat.event("thread_goal_updated", threadId=self.id, goal=goal, **keys))

    def open_issue(self, title, output):
        call = {"server": "tracker", "tool": "create_issue", "arguments": {"title": title}}
        self.add(self.mcp_result(call, {"content": [{"type": "text", "text": output}]}))

    def mcp_result(self, call, result):
        return self.chat.item("McpToolCall", **call, status="completed", result=result)

    def send_off(self, errand):
        """Start a sub-agent on an errand, and return its scene."""
        helper = type(self)(self.folder, self.clock)
        helper.root = self.root
        source = {"subagent": {"thread_spawn": {"parent_thread_id": self.id, "depth": 1}}}
        amend_first_line(helper.chat, source=source, **self.marks_of_helper(helper))
        self.use("spawn_agent", {"message": errand}, json.dumps({"agent_id": helper.id}))
        helper.ask(errand)
        return helper

    def marks_of_helper(self, helper):
        """Return the keys that mark a file's first line as a sub-agent's."""
        return {"thread_source": "subagent", "session_id": helper.root}

    def hear_back(self, helper, report):
        """Record the report twice, as Codex does: as the result of waiting, and as a notice."""
        helper.say(report)
        output = json.dumps({"status": {helper.id: {"completed": report}}})
        self.use("wait_agent", {"targets": [helper.id]}, output)
        self.notify(helper, report)

    def notify(self, helper, report):
        """Record the notice of a sub-agent's report, which stands in the user's place."""
        news = json.dumps({"agent_path": helper.id, "status": {"completed": report}})
        text = f"<subagent_notification>\n{news}\n</subagent_notification>"
        content = [{"type": "input_text", "text": text}]
        self.add(self.chat.response("message", role="user", content=content))


class LegacyCodexScene(CodexScene):
    """A scene in Codex's layout without `history_mode`."""

    FORM = LegacyCodexChat

    def refuse_command(self, command):
        self.use("shell_command", {"command": command}, "exec command rejected by user")

    def refuse_edit(self, path):
        patch, _ = self.chat.patch({"edit": path})
        self.use("apply_patch", {"input": patch}, "patch rejected by user")

    def mcp_result(self, call, result):
        return self.chat.event("mcp_tool_call_end", invocation=call, result={"Ok": result})

    def marks_of_helper(self, helper):
        return {}

    def mark(self):
        """Return how many prompts have been written."""
        return self.chat.path.read_bytes().count(b'"user_message"')

    def rewind(self, mark):
        self.add(self.chat.event("thread_rolled_back", num_turns=self.mark() - mark))


class CopilotScene:
    """A scene in Copilot CLI. A sub-agent writes in its parent's file, under an `agentId`."""

    def __init__(self, folder, clock):
        self.folder = folder
        self.clock = clock
        self.id = new_id()
        self.records = []
        self.keys = {}  # added to every record

    def add(self, kind, **data):
        """Add a record, and write the whole file anew."""
        keys = {"id": new_id(), "timestamp": iso(self.clock.tick()), **self.keys}
        self.records.append((kind, data, keys))
        copilot_chat(self.folder, *self.records, chat=self.id)

    def ask(self, words):
        self.add("user.message", content=words)

    def say(self, words):
        self.add("assistant.message", content=words)

    def start(self, tool, arguments):
        """Record the start of a tool's call, and return its id for `finish`."""
        call = new_id()
        self.add("tool.execution_start", toolCallId=call, toolName=tool, arguments=arguments)
        return call

    def finish(self, call, output, **data):
        self.add(
            "tool.execution_complete",
            toolCallId=call,
            success=True,
            result={"content": output},
            **data,
        )

    def use(self, tool, arguments, output):
        self.finish(self.start(tool, arguments), output)

    def edit(self, path):
        self.finish(self.start("create", {"path": str(self.folder / path)}), "Created")

    def run(self, command, output, exit=0):
        call = self.start("bash", {"command": command})
        self.finish(call, output, shellExecution={"exitCode": exit})

    def refuse(self, tool, arguments, words):
        message = "The user rejected this tool call."
        if words:
            message += f" User feedback: {words}"
        call = self.start(tool, arguments)
        error = {"message": message, "code": "denied"}
        self.add("tool.execution_complete", toolCallId=call, success=False, error=error)

    def refuse_command(self, command, words=""):
        self.refuse("bash", {"command": command}, words)

    def refuse_edit(self, path, words=""):
        self.refuse("create", {"path": f"{self.folder}/{path}"}, words)

    def refuse_reading(self, path, words=""):
        self.refuse("view", {"path": f"{self.folder}/{path}"}, words)

    def propose(self, plan, approved, words=""):
        """Write a plan's file, and record the user's verdict on it."""
        self.edit(throwaway_home() / f".copilot/session-state/{self.id}/plan.md")
        call = self.start("exit_plan_mode", {"summary": "A short trip"})
        self.add("human_response.recorded", toolCallId=call, response={"planContent": plan})
        output = "Plan approved! Go on." if approved else "Plan not approved."
        if words and not approved:
            output += f" User feedback:\n{words}\n\nPlease update the plan and ask again."
        self.finish(call, output)

    def open_issue(self, title, output):
        self.use("tracker-create_issue", {"title": title}, output)

    def send_off(self, errand):
        """Start a sub-agent on an errand, and return its scene."""
        helper = CopilotScene(self.folder, self.clock)
        helper.id = self.id
        helper.records = self.records
        helper.keys = {"agentId": new_id()}
        helper.call = self.start("task", {"agent_type": "general-purpose", "prompt": errand})
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        helper.say(report)
        self.finish(helper.call, report)

    def mark(self):
        return len(self.records)

    def rewind(self, mark):
        del self.records[mark:]


class GeminiScene:
    """A scene in Gemini CLI."""

    def __init__(self, folder, clock):
        self.folder = folder
        self.clock = clock
        self.id = new_id()
        self.records = []
        self.top = throwaway_home() / ".gemini/tmp" / random_hex(digits=8)
        self.started = clock.now  # the file is written anew at each step, but must only grow

    def add(self, kind, content, **keys):
        """Record a message, and return it."""
        message = {
            "id": new_id(),
            "timestamp": iso(self.clock.tick()),
            "type": kind,
            "content": content,
            **keys,
        }
        self.records.append(message)
        self.save()
        return message

    def save(self):
        header = {"chat": self.id, "slug": self.top.name, "started": self.started}
        gemini_chat(self.folder, *self.records, **header)

    def ask(self, words):
        self.add("user", [{"text": words}])

    def say(self, words):
        self.add("gemini", words)

    @staticmethod
    def calls(tool, arguments, output, status="success", **keys):
        """Return the `toolCalls` of a message that makes one call."""
        key = "output" if status == "success" else "error"
        result = [{"functionResponse": {"response": {key: output}}}]
        return [{"name": tool, "args": arguments, "status": status, "result": result, **keys}]

    def use(self, *call, **keys):
        """Record a message that makes one call, given as for `calls`, and return it."""
        return self.add("gemini", "", toolCalls=self.calls(*call, **keys))

    def edit(self, path):
        shown = {"filePath": str(self.folder / path)}
        self.use("write_file", {"file_path": path}, "Created", resultDisplay=shown)

    def run(self, command, output, exit=0):
        output = f"Output: {output}"
        if exit:
            output += f"\nExit Code: {exit}"
        self.use("run_shell_command", {"command": command}, output)

    def refuse(self, tool, arguments):
        output = "[Operation Cancelled] Reason: User denied execution."
        self.use(tool, arguments, output, "cancelled")
        self.add("info", "Request cancelled.")

    def refuse_command(self, command):
        self.refuse("run_shell_command", {"command": command})

    def refuse_edit(self, path):
        self.refuse("write_file", {"file_path": path})

    def refuse_reading(self, path):
        self.refuse("read_file", {"file_path": path})

    def draft(self, tool, **arguments):
        """Use a tool on the plan's file."""
        shown = {"filePath": f"{self.top}/{self.id}/plans/trip.md"}
        self.use(tool, {"file_path": "trip.md", **arguments}, "Written", resultDisplay=shown)

    def decide(self, approved, words=""):
        """Record the user's verdict on the plan."""
        if approved:
            output = "Plan approved. Switching to Default mode."
        elif words:
            output = f"Plan rejected. User feedback: {words}\n\nThe plan is stored at: trip.md"
        else:
            output = "Plan rejected. No feedback provided."
        self.use("exit_plan_mode", {"plan_filename": "trip.md"}, output)

    def propose(self, plan, approved, words=""):
        self.draft("write_file", content=plan)
        self.decide(approved, words)

    def revise(self, old, new):
        self.draft("replace", old_string=old, new_string=new)

    def open_issue(self, title, output):
        self.use("mcp_tracker_create_issue", {"title": title}, output)

    def send_off(self, errand):
        """Start a sub-agent on an errand, and return its scene."""
        helper = GeminiHelper(self)
        helper.arguments = {"agent_name": "generalist", "prompt": errand}
        helper.message = self.use("invoke_agent", helper.arguments, "", "executing")
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        """Write the message that holds the call again, now with the report."""
        output = f"Subagent 'generalist' finished.\nTermination Reason: GOAL\nResult:\n{report}"
        calls = self.calls("invoke_agent", helper.arguments, output)
        self.records.append(helper.message | {"toolCalls": calls})
        self.save()

    def mark(self):
        return len(self.records)

    def rewind(self, mark):
        self.records.append({"$rewindTo": self.records[mark]["id"]})


class GeminiHelper(GeminiScene):
    """A sub-agent of Gemini CLI, with a file of its own under its parent's id."""

    def __init__(self, parent):
        super().__init__(parent.folder, parent.clock)
        self.path = parent.top / f"chats/{parent.id}/{self.id}.jsonl"

    def save(self):
        write(self.path, jsonl([{"sessionId": self.id, "kind": "subagent"}, *self.records]))


class OpenCodeScene:
    """A scene in OpenCode 1.x. A sub-agent is a chat of its own that names its parent."""

    def __init__(self, folder, clock, **columns):
        self.folder = folder
        self.clock = clock
        self.store = OpenCodeStore()
        self.messages = []
        self.id = self.store.session(folder, at=clock.tick(), **columns)

    def add(self, role, *parts, **data):
        message = self.store.message(self.id, role, *parts, at=self.clock.tick(), **data)
        self.messages.append(message)

    def ask(self, words):
        self.add("user", words)

    def say(self, words):
        self.add("assistant", words, finish="stop")

    def use(self, *call, **state):
        self.add("assistant", opencode_tool(*call, **state), finish="tool-calls")

    def edit(self, path):
        self.use("write", {"filePath": str(self.folder / path)})

    def run(self, command, output, exit=0):
        self.use("bash", {"command": command}, output=output, metadata={"exit": exit})

    def refuse(self, tool, arguments, words):
        feedback = f" with the following feedback: {words}" if words else "."
        error = f"The user rejected permission to use this specific tool call{feedback}"
        self.use(tool, arguments, "error", error=error)

    def refuse_command(self, command, words=""):
        self.refuse("bash", {"command": command}, words)

    def refuse_edit(self, path, words=""):
        self.refuse("write", {"filePath": f"{self.folder}/{path}"}, words)

    def refuse_reading(self, path, words=""):
        self.refuse("read", {"filePath": f"{self.folder}/{path}"}, words)

    def draft(self, tool, **arguments):
        """Use a tool on the plan's file."""
        self.use(tool, {"filePath": f"{self.folder}/.opencode/plans/1-calm-sea.md", **arguments})

    def decide(self, approved):
        """Record the user's verdict on the plan."""
        if approved:
            self.use("plan_exit", {}, output="User approved switching to build agent.")
            self.add("user", {"type": "text", "text": "Execute the plan", "synthetic": True})
        else:
            self.use("plan_exit", {}, "error", error="The user dismissed this question")

    def propose(self, plan, approved):
        self.draft("write", content=plan)
        self.decide(approved)

    def revise(self, old, new):
        self.draft("edit", oldString=old, newString=new)

    def open_issue(self, title, output):
        self.use("tracker_create_issue", {"title": title}, output=output)

    def send_off(self, errand):
        """Start a sub-agent on an errand, and return its scene."""
        self.use("task", {"prompt": errand}, "running")
        helper = OpenCodeScene(self.folder, self.clock, parent_id=self.id)
        helper.errand = errand
        helper.message = self.messages[-1]
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        """Put the report in the part that holds the call, which is changed in place."""
        helper.say(report)
        output = (
            f'<task id="{helper.id}" state="completed">\n'
            f"<task_result>\n{report}\n</task_result>\n"
            "</task>"
        )
        part = json.dumps(opencode_tool("task", {"prompt": helper.errand}, output=output))
        with database(self.store.path) as db:
            db.execute("UPDATE part SET data = ? WHERE message_id = ?", [part, helper.message])
            db.execute(
                "UPDATE message SET time_updated = ? WHERE id = ?",
                [self.clock.tick() * MILLISECONDS, helper.message],
            )

    def mark(self):
        return len(self.messages)

    def rewind(self, mark):
        """Delete the later messages, as OpenCode does once the chat goes on.

        Until then it only hides them.
        """
        with database(self.store.path) as db:
            for message in self.messages[mark:]:
                db.execute("DELETE FROM message WHERE id = ?", [message])
        del self.messages[mark:]


class CursorScene:
    """A scene in Cursor, whose transcript holds no times and no tool's result."""

    def __init__(self, folder, clock):
        self.folder = folder
        self.id = new_id()
        self.records = []

    def add(self, record):
        self.records.append(record)
        self.save()

    def save(self):
        cursor_chat(self.folder, *self.records, chat=self.id)

    def ask(self, words):
        self.add(cursor_user(words))

    def say(self, words):
        self.add(cursor_reply(words))

    def edit(self, path):
        self.add(cursor_reply("", ("Write", {"path": str(self.folder / path)})))

    def offer(self, plan):
        self.add(cursor_reply("", ("CreatePlan", {"name": "Trip", "plan": plan})))

    def send_off(self, errand):
        """Start a sub-agent on an errand, and return its scene."""
        self.add(cursor_reply("", ("Task", {"prompt": errand})))
        helper = CursorHelper(self)
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        helper.say(report)
        helper.add({"type": "turn_ended", "status": "success"})


class CursorHelper(CursorScene):
    """A sub-agent of Cursor, with a file of its own beside its parent's."""

    def __init__(self, parent):
        super().__init__(parent.folder, None)
        top = throwaway_home() / ".cursor/projects" / cursor_slug(parent.folder)
        self.path = top / f"agent-transcripts/{parent.id}/subagents/{self.id}.jsonl"

    def save(self):
        write(self.path, jsonl(self.records))


SCENES = {
    "claude": ClaudeScene,
    "claude-older": OlderClaudeScene,
    "codex": CodexScene,
    "codex-legacy": LegacyCodexScene,
    "copilot": CopilotScene,
    "cursor": CursorScene,
    "gemini": GeminiScene,
    "opencode": OpenCodeScene,
}


def scene(agent, folder, ask=ASK):
    """Return a new chat in which the user has said `ask`, or with None an empty one."""
    chat = SCENES[agent](folder, Clock())
    if ask:
        chat.ask(ask)
    return chat
