"""Play the same scene in any agent, and have it recorded as that agent records it.

    chat = scene("gemini", project)       # the user has said ASK, and the turn is open
    chat.edit("a.md")                     # relative to the chat's folder; the file is not touched
    chat.refuse_command("rm x", "Keep it.")
    chat.propose("1. Pack", approved=True)
    helper = chat.send_off("Find a hotel")
    helper.edit("hotels.md")
    chat.hear_back(helper, "Found one.")
    chat.say("Done.")                     # ends the turn; `ask` opens the next

Each step is on disk when it returns. An agent lacks the steps that it does not record.
"""

import json
import time

from .chats import ClaudeChat, CodexChat, LegacyCodexChat, iso, new_id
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
    """One for a chat and its sub-agents, so that their steps are a second apart and in order."""

    def __init__(self):
        self.now = time.time() - 3600

    def tick(self):
        self.now += 1
        return self.now


class FileScene:
    """A scene on top of one of support.chats, which is `.chat`."""

    def __init__(self, folder, clock):
        self.folder, self.clock = folder, clock
        self.chat = self.FORM(folder, [], at=clock.tick())
        self.id = self.chat.id

    def play(self, records):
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
    FORM = ClaudeChat
    REFUSAL = "The user doesn't want to proceed with this tool use. The tool use was rejected. "

    def say(self, words):
        self.add(self.chat.assistant({"type": "text", "text": words}, "end_turn"))

    def inject(self, content, **keys):
        """A row in the user's place that does not say who wrote it, unless `keys` do."""
        self.add(self.chat.user(content, **keys))

    def queue(self, operation, words=None):
        row = {"type": "queue-operation", "operation": operation, "sessionId": self.id}
        self.add(row | ({"content": words} if words else {}))

    def deliver(self, words, **keys):
        """A queued message reaches the model in the middle of a turn."""
        queued = {"type": "queued_command", "prompt": words, "commandMode": "prompt", **keys}
        self.add(self.chat.record({"attachment": queued, "type": "attachment"}))

    def use(self, tool, arguments, output, details=None):
        self.play(self.chat.tool(tool, arguments, output, details or {}))

    def refuse(self, tool, arguments, words):
        call, result = self.chat.tool(tool, arguments, self.refusal(words), None, failed=True)
        self.add(call, result | self.marks_of_refusal(words))

    def refusal(self, words):
        if words:
            return f"{self.REFUSAL}To tell you how to proceed, the user said:\n{words}"
        return f"{self.REFUSAL}STOP what you are doing and wait for the user to tell you how to proceed."

    def marks_of_refusal(self, words):
        return {"toolDenialKind": "user-rejected"} | (
            {"userFeedback": words, "feedbackTyped": True} if words else {}
        )

    def refuse_command(self, command, words=""):
        self.refuse("Bash", {"command": command}, words)

    def refuse_edit(self, path, words=""):
        self.refuse("Write", {"file_path": f"{self.folder}/{path}", "content": "new"}, words)

    def refuse_reading(self, path, words=""):
        self.refuse("Read", {"file_path": f"{self.folder}/{path}"}, words)

    def propose(self, plan, approved, words=""):
        self.use(
            "Write",
            {"file_path": f"{throwaway_home()}/.claude/plans/calm-sea.md", "content": plan},
            "Created",
        )
        if approved:
            self.use("ExitPlanMode", {"plan": plan}, "User has approved your plan.", {"plan": plan})
        else:
            self.refuse("ExitPlanMode", {"plan": plan}, words)

    def open_issue(self, title, output):
        self.use("mcp__tracker__create_issue", {"title": title}, [{"type": "text", "text": output}])

    def send_off(self, errand):
        helper = ClaudeHelper(self)
        details = {"status": "completed", "agentId": helper.id}
        call, helper.result = self.chat.tool("Agent", {"prompt": errand}, "", details)
        self.chat.leaf = call["uuid"]
        self.add(call)
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        helper.say(report)
        blocks = [
            {"type": "text", "text": text}
            for text in (report, f"agentId: {helper.id} (for resuming)")
        ]
        (result,) = helper.result["message"]["content"]
        self.inject([result | {"content": blocks}], toolUseResult=helper.result["toolUseResult"])

    def mark(self):
        return self.chat.leaf

    def rewind(self, mark):
        self.chat.leaf = mark


class OlderClaudeScene(ClaudeScene):
    """A refusal is known only by its text."""

    def marks_of_refusal(self, words):
        return {}


class ClaudeHelper(ClaudeScene):
    def __init__(self, parent):
        super().__init__(parent.folder, parent.clock)
        self.parent = parent
        self.chat.path = move(
            self.chat.path, parent.chat.path.with_suffix("") / f"subagents/agent-{self.id}.jsonl"
        )

    def play(self, records):
        super().play(
            one | {"isSidechain": True, "agentId": self.id, "sessionId": self.parent.id}
            for one in records
        )


class CodexScene(FileScene):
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
        self.add(
            self.chat.response(
                "function_call", name=tool, arguments=json.dumps(arguments), call_id=call
            ),
            self.chat.response("function_call_output", call_id=call, output=output),
        )

    def refuse_command(self, command):
        words = ["/bin/bash", "-lc", command]
        self.add(self.chat.item("CommandExecution", command=words, status="declined", exit_code=-1))

    def refuse_edit(self, path):
        self.add(
            self.chat.item(
                "FileChange", changes={f"{self.folder}/{path}": {"type": "add"}}, status="declined"
            )
        )

    def offer(self, plan):
        """The turn ends on the plan, and the verdict is the user's next prompt."""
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
        helper = type(self)(self.folder, self.clock)
        helper.root = self.root
        source = {"subagent": {"thread_spawn": {"parent_thread_id": self.id, "depth": 1}}}
        amend_first_line(helper.chat, source=source, **self.marks_of_helper(helper))
        self.use("spawn_agent", {"message": errand}, json.dumps({"agent_id": helper.id}))
        helper.ask(errand)
        return helper

    def marks_of_helper(self, helper):
        return {"thread_source": "subagent", "session_id": helper.root}

    def hear_back(self, helper, report):
        """Codex says it twice: as the result of waiting, and as a notice."""
        helper.say(report)
        self.use(
            "wait_agent",
            {"targets": [helper.id]},
            json.dumps({"status": {helper.id: {"completed": report}}}),
        )
        self.notify(helper, report)

    def notify(self, helper, report):
        news = json.dumps({"agent_path": helper.id, "status": {"completed": report}})
        content = [
            {
                "type": "input_text",
                "text": f"<subagent_notification>\n{news}\n</subagent_notification>",
            }
        ]
        self.add(self.chat.response("message", role="user", content=content))


class LegacyCodexScene(CodexScene):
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
        return self.chat.path.read_bytes().count(b'"user_message"')

    def rewind(self, mark):
        self.add(self.chat.event("thread_rolled_back", num_turns=self.mark() - mark))


class CopilotScene:
    def __init__(self, folder, clock):
        self.folder, self.clock, self.id, self.records, self.keys = folder, clock, new_id(), [], {}

    def add(self, kind, **data):
        self.records.append((kind, data, {"timestamp": iso(self.clock.tick()), **self.keys}))
        copilot_chat(self.folder, *self.records, chat=self.id)

    def ask(self, words):
        self.add("user.message", content=words)

    def say(self, words):
        self.add("assistant.message", content=words)

    def start(self, tool, arguments):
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
        self.finish(
            self.start("bash", {"command": command}), output, shellExecution={"exitCode": exit}
        )

    def refuse(self, tool, arguments, words):
        message = "The user rejected this tool call." + (
            f" User feedback: {words}" if words else ""
        )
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
        self.edit(throwaway_home() / f".copilot/session-state/{self.id}/plan.md")
        call = self.start("exit_plan_mode", {"summary": "A short trip"})
        self.add("human_response.recorded", toolCallId=call, response={"planContent": plan})
        feedback = (
            f" User feedback:\n{words}\n\nPlease update the plan and ask again." if words else ""
        )
        self.finish(call, "Plan approved! Go on." if approved else f"Plan not approved.{feedback}")

    def open_issue(self, title, output):
        self.use("tracker-create_issue", {"title": title}, output)

    def send_off(self, errand):
        helper = CopilotScene(self.folder, self.clock)
        helper.id, helper.records, helper.keys = self.id, self.records, {"agentId": new_id()}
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
    def __init__(self, folder, clock):
        self.folder, self.clock, self.id, self.records = folder, clock, new_id(), []
        self.top = throwaway_home() / ".gemini/tmp" / new_id()[:8]

    def add(self, kind, content, **keys):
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
        gemini_chat(self.folder, *self.records, chat=self.id, slug=self.top.name)

    def ask(self, words):
        self.add("user", [{"text": words}])

    def say(self, words):
        self.add("gemini", words)

    @staticmethod
    def calls(tool, arguments, output, status="success", **keys):
        result = [
            {
                "functionResponse": {
                    "response": {"output" if status == "success" else "error": output}
                }
            }
        ]
        return [{"name": tool, "args": arguments, "status": status, "result": result, **keys}]

    def use(self, *call, **keys):
        return self.add("gemini", "", toolCalls=self.calls(*call, **keys))

    def edit(self, path):
        self.use(
            "write_file",
            {"file_path": path},
            "Created",
            resultDisplay={"filePath": str(self.folder / path)},
        )

    def run(self, command, output, exit=0):
        self.use(
            "run_shell_command",
            {"command": command},
            f"Output: {output}" + f"\nExit Code: {exit}" * bool(exit),
        )

    def refuse(self, tool, arguments):
        self.use(
            tool, arguments, "[Operation Cancelled] Reason: User denied execution.", "cancelled"
        )
        self.add("info", "Request cancelled.")

    def refuse_command(self, command):
        self.refuse("run_shell_command", {"command": command})

    def refuse_edit(self, path):
        self.refuse("write_file", {"file_path": path})

    def refuse_reading(self, path):
        self.refuse("read_file", {"file_path": path})

    def draft(self, tool, **arguments):
        shown = {"filePath": f"{self.top}/{self.id}/plans/trip.md"}
        self.use(tool, {"file_path": "trip.md", **arguments}, "Written", resultDisplay=shown)

    def decide(self, approved, words=""):
        feedback = (
            f"User feedback: {words}\n\nThe plan is stored at: trip.md"
            if words
            else "No feedback provided."
        )
        output = (
            "Plan approved. Switching to Default mode."
            if approved
            else f"Plan rejected. {feedback}"
        )
        self.use("exit_plan_mode", {"plan_filename": "trip.md"}, output)

    def propose(self, plan, approved, words=""):
        self.draft("write_file", content=plan)
        self.decide(approved, words)

    def revise(self, old, new):
        self.draft("replace", old_string=old, new_string=new)

    def open_issue(self, title, output):
        self.use("mcp_tracker_create_issue", {"title": title}, output)

    def send_off(self, errand):
        helper = GeminiHelper(self)
        helper.arguments = {"agent_name": "generalist", "prompt": errand}
        helper.message = self.use("invoke_agent", helper.arguments, "", "executing")
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        """The message that holds the call is written again."""
        output = f"Subagent 'generalist' finished.\nTermination Reason: GOAL\nResult:\n{report}"
        self.records.append(
            helper.message | {"toolCalls": self.calls("invoke_agent", helper.arguments, output)}
        )
        self.save()

    def mark(self):
        return len(self.records)

    def rewind(self, mark):
        self.records.append({"$rewindTo": self.records[mark]["id"]})


class GeminiHelper(GeminiScene):
    def __init__(self, parent):
        super().__init__(parent.folder, parent.clock)
        self.path = parent.top / f"chats/{parent.id}/{self.id}.jsonl"

    def save(self):
        write(self.path, jsonl([{"sessionId": self.id, "kind": "subagent"}, *self.records]))


class OpenCodeScene:
    def __init__(self, folder, clock, **columns):
        self.folder, self.clock, self.store, self.messages = folder, clock, OpenCodeStore(), []
        self.id = self.store.session(folder, at=clock.tick(), **columns)

    def add(self, role, *parts, **data):
        self.messages.append(
            self.store.message(self.id, role, *parts, at=self.clock.tick(), **data)
        )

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
        self.use(tool, {"filePath": f"{self.folder}/.opencode/plans/1-calm-sea.md", **arguments})

    def decide(self, approved):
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
        self.use("task", {"prompt": errand}, "running")
        helper = OpenCodeScene(self.folder, self.clock, parent_id=self.id)
        helper.errand, helper.message = errand, self.messages[-1]
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        """The part that holds the call is changed in place."""
        helper.say(report)
        output = f'<task id="{helper.id}" state="completed">\n<task_result>\n{report}\n</task_result>\n</task>'
        part = json.dumps(opencode_tool("task", {"prompt": helper.errand}, output=output))
        with database(self.store.path) as db:
            db.execute("UPDATE part SET data = ? WHERE message_id = ?", [part, helper.message])
            db.execute(
                "UPDATE message SET time_updated = ? WHERE id = ?",
                [self.clock.tick() * 1000, helper.message],
            )

    def mark(self):
        return len(self.messages)

    def rewind(self, mark):
        """As it is once the chat goes on. Until then the messages are only hidden."""
        with database(self.store.path) as db:
            db.executemany(
                "DELETE FROM message WHERE id = ?", [[message] for message in self.messages[mark:]]
            )
        del self.messages[mark:]


class CursorScene:
    """A transcript holds no times and no tool's result."""

    def __init__(self, folder, clock):
        self.folder, self.id, self.records = folder, new_id(), []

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
        self.add(cursor_reply("", ("Task", {"prompt": errand})))
        helper = CursorHelper(self)
        helper.ask(errand)
        return helper

    def hear_back(self, helper, report):
        helper.say(report)
        helper.add({"type": "turn_ended", "status": "success"})


class CursorHelper(CursorScene):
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
    """A new chat in which the user has said `ask`; with None, one in which nothing has happened."""
    chat = SCENES[agent](folder, Clock())
    if ask:
        chat.ask(ask)
    return chat
