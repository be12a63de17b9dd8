"""Claude Code: the Messages API.

A deferred tool is loaded with ToolSearch first, as a real model must do. Auto mode's safety check
is answered here too: it blocks an action that contains the word RISKY and allows any other.
"""

from __future__ import annotations

import json
import re
from http import HTTPStatus
from pathlib import Path

from ..script import QUOTA, Step, next_step
from .common import (
    TITLE,
    WEEK_RESETS_LATER_BY,
    Json,
    PlanItem,
    Reply,
    event_stream,
    full_tool_name,
    json_reply,
    merge,
    named_event,
    parse_call,
    parse_plan,
    parse_write,
    random_id,
)

PACKAGE = "@anthropic-ai/claude-code@2.1.358"
PRIVATE_FOLDER_MODE = 0o700
EXTRA_CALL = "toolu_extra"  # id prefix of the calls that do not count as a line of the script
CALL_ID_DIGITS = 20
MESSAGE_ID_DIGITS = 24
USAGE = {"input_tokens": 100, "output_tokens": 20}
PERCENT = 100
WARNING_SHARE = 0.9  # of the five-hour window

# How Claude Code's own words in the user's role begin.
NOT_A_PROMPT = ("<system-reminder>", "Tool loaded")
# "Primary working directory: /trip/kyoto (was /trip)" gives "/trip/kyoto".
WORKING_FOLDER = re.compile(r"Primary working directory: (.+?)(?: \(was .*)?$", re.MULTILINE)
# A deferred tool is listed on a line of its own: "mcp__acm__note_add", or "TaskCreate".
LISTED_TOOL = re.compile(r"^(?:mcp__[\w-]+|[A-Z]\w+)$", re.MULTILINE)
TASK_CREATED = re.compile(r"Task #\d+ created")


# ---- Settings ------------------------------------------------------------------------------------


def configure(home: Path, url: str) -> dict[str, str]:
    """Write its settings. Return no variables, as the settings hold them all."""
    scratch = home / ".cache/claude-tmp"
    scratch.mkdir(mode=PRIVATE_FOLDER_MODE, parents=True, exist_ok=True)
    env = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "CLAUDE_CODE_TMPDIR": str(scratch),
    }
    merge(home / ".claude/settings.json", env=env)
    merge(home / ".claude.json", hasCompletedOnboarding=True)
    return {}


def subscribe(home: Path) -> None:
    """Log in as on a subscription, the only kind of login that reads the quota's headers."""
    login = {"ANTHROPIC_AUTH_TOKEN": "", "CLAUDE_CODE_OAUTH_TOKEN": "dummy"}
    merge(home / ".claude/settings.json", env=login)


# ---- Reading a request ---------------------------------------------------------------------------


def blocks_of(content: str | list[Json]) -> list[Json]:
    """Return content as a list of blocks. A string stands for one block of text."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


def text_of(content: str | list[Json]) -> str:
    """Return the text in some content, without its other blocks."""
    return "\n".join(block["text"] for block in blocks_of(content) if block["type"] == "text")


def latest_turn(messages: list[Json]) -> tuple[str, list[str]]:
    """Return the latest prompt and the tool results since."""
    prompt = ""
    results = []
    for message in messages:
        if message["role"] != "user":
            continue
        for block in blocks_of(message["content"]):
            if block["type"] == "text" and not block["text"].startswith(NOT_A_PROMPT):
                prompt = block["text"]
                results = []
            elif block["type"] == "tool_result" and not block["tool_use_id"].startswith(EXTRA_CALL):
                results.append(text_of(block.get("content", "")))
    return prompt, results


def history_of(body: Json) -> str:
    """Return all the text of a request: the system prompt, the messages and the tool results."""
    texts = [text_of(body["system"])]
    for message in body["messages"]:
        for block in blocks_of(message["content"]):
            texts.append(block.get("text") or text_of(block.get("content", "")))
    return "\n".join(texts)


# ---- Taking a step -------------------------------------------------------------------------------


def content_for(step: Step, body: Json) -> list[Json]:
    """Return the blocks that take a step, or one that first loads the tools that it needs."""
    if step.verb == "say":
        return blocks_of(step.rest)

    history = history_of(body)
    loaded = [tool["name"] for tool in body["tools"]]
    known = loaded + LISTED_TOOL.findall(history)
    calls = []
    for ending, arguments in tool_calls(step, history):
        calls.append((full_tool_name(ending, known), arguments))

    deferred = {name for name, _ in calls if name in known and name not in loaded}
    if deferred:
        query = "select:" + ",".join(sorted(deferred))
        return [tool_use("ToolSearch", {"query": query}, counts=False)]

    blocks = []
    for number, (name, arguments) in enumerate(calls, 1):
        is_last = number == len(calls)
        blocks.append(tool_use(name, arguments, counts=is_last))
    return blocks


def tool_calls(step: Step, history: str) -> list[tuple[str, Json]]:
    """Return the name, or its ending, and the arguments of each call that a step stands for."""
    if step.verb == "shell":
        return [("Bash", {"command": step.rest})]
    if step.verb == "write":
        path, content = parse_write(step)
        folder = WORKING_FOLDER.findall(history)[-1]
        return [("Write", {"file_path": str(Path(folder, path)), "content": content})]
    if step.verb == "plan":
        return task_calls(parse_plan(step), history)
    return [parse_call(step)]


def task_calls(items: list[PlanItem], history: str) -> list[tuple[str, Json]]:
    """Return calls that make a task of each item, and then calls that complete those done."""
    first_number = len(TASK_CREATED.findall(history)) + 1
    creations = []
    updates = []
    for number, item in enumerate(items, first_number):
        creations.append(("TaskCreate", {"subject": item.title, "description": item.title}))
        if item.is_done:
            updates.append(("TaskUpdate", {"taskId": str(number), "status": "completed"}))
    return creations + updates


def tool_use(name: str, arguments: Json, counts: bool) -> Json:
    """Return a block that calls a tool. If it counts, its result moves the script on a line."""
    prefix = "toolu" if counts else EXTRA_CALL
    call_id = random_id(f"{prefix}_", CALL_ID_DIGITS)
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


# ---- Replying ------------------------------------------------------------------------------------


def respond(path: str, body: Json) -> Reply:
    route = path.partition("?")[0]
    if route != "/v1/messages":
        return error_reply(HTTPStatus.NOT_FOUND, "not_found_error", "Not found")
    if not body.get("tools"):  # a side request, such as naming the chat
        return message_reply(body, blocks_of(json.dumps({"title": TITLE})))
    prompt, results = latest_turn(body["messages"])
    step = next_step(prompt, results)
    if step.verb == "limit":
        message = "You have reached your usage limit."
        return error_reply(HTTPStatus.TOO_MANY_REQUESTS, "rate_limit_error", message)
    return message_reply(body, content_for(step, body))


def error_reply(status: HTTPStatus, kind: str, message: str) -> Reply:
    return json_reply({"type": "error", "error": {"type": kind, "message": message}}, status)


def message_reply(body: Json, content: list[Json]) -> Reply:
    """Return the model's message, whole or streamed as the request asks."""
    message = {
        "id": random_id("msg_", MESSAGE_ID_DIGITS),
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "usage": USAGE,
    }
    stop = stop_fields(body, content)
    if not body.get("stream"):
        return json_reply({**message, **stop, "content": content})

    events = [{"type": "message_start", "message": {**message, "content": []}}]
    for index, block in enumerate(content):
        events += block_events(index, block)
    events.append({"type": "message_delta", "delta": stop, "usage": USAGE})
    events.append({"type": "message_stop"})
    return event_stream(*map(named_event, events))


def stop_fields(body: Json, content: list[Json]) -> Json:
    """Return why a message ends, with the safety check's verdicts if the request asks for them."""
    calls = [block for block in content if block["type"] == "tool_use"]
    fields: Json = {"stop_reason": "tool_use" if calls else "end_turn"}
    if body.get("safeguards"):
        verdicts = {call["id"]: verdict_on(call) for call in calls}
        status = {"type": "available", "tool_uses": verdicts}
        fields["safeguard_results"] = [{"type": "dangerous_tool_use", "status": status}]
    return fields


def verdict_on(call: Json) -> Json:
    """Return what auto mode's safety check says of a tool call."""
    if "RISKY" in json.dumps(call["input"]):
        return {"type": "evaluated", "outcome": "flagged", "explanation": "Marked as risky"}
    return {"type": "evaluated", "outcome": "not_flagged"}


def block_events(index: int, block: Json) -> list[Json]:
    """Return the events that stream a block: it starts empty, and one delta fills it."""
    if block["type"] == "text":
        empty_block = {**block, "text": ""}
        delta = {"type": "text_delta", "text": block["text"]}
    else:
        empty_block = {**block, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return [
        {"type": "content_block_start", "index": index, "content_block": empty_block},
        {"type": "content_block_delta", "index": index, "delta": delta},
        {"type": "content_block_stop", "index": index},
    ]


def quota_headers(status: HTTPStatus) -> dict[str, str]:
    """Return the headers that report QUOTA; on a refusal, they say that all of it is used."""
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        share = 1.0
        state = "rejected"
    else:
        share = QUOTA["used"] / PERCENT
        state = "allowed_warning" if share >= WARNING_SHARE else "allowed"
    values = {
        "status": state,
        "reset": QUOTA["resets"],
        "representative-claim": "five_hour",
        "5h-status": state,
        "5h-utilization": share,
        "5h-reset": QUOTA["resets"],
        "7d-utilization": 0.31,
        "7d-reset": QUOTA["resets"] + WEEK_RESETS_LATER_BY,
    }
    return {f"anthropic-ratelimit-unified-{key}": str(value) for key, value in values.items()}
