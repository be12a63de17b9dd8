"""GitHub Copilot CLI with its own provider: the scripted model, over OpenAI chat completions."""

import re
from http import HTTPStatus
from pathlib import Path

from .. import PREFIX
from ..script import Step, next_step
from .common import (
    SUMMARY,
    Json,
    PlanItem,
    Reply,
    chat_stream,
    chat_text,
    chat_tool_call,
    full_tool_name,
    json_reply,
    parse_call,
    parse_plan,
    parse_write,
    random_id,
    write_json,
)

PACKAGE = "@github/copilot@1.0.102"
ID_DIGITS = 12
LIMIT = {"message": "You have no quota left.", "code": "quota_exceeded"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def configure(home: Path, url: str) -> dict[str, str]:
    """Write its provider, and its settings unless it has some. Return its variables."""
    provider = {"name": "rig", "type": "openai", "baseUrl": f"{url}/v1", "apiKey": "dummy"}
    model = {"id": "scripted", "provider": "rig"}
    write_json(home / ".copilot/providers.json", {"providers": [provider], "models": [model]})
    settings = home / ".copilot/settings.json"
    if not settings.exists():
        write_json(settings, {"model": "rig/scripted", "autoUpdate": False})
    # The binary unpacks 235 MB on first start: do that once, not once per home.
    return {"COPILOT_OFFLINE": "true", "COPILOT_PKG_CACHE_HOME": str(PREFIX / "copilot-cache")}


# ---- Reading a request ---------------------------------------------------------------------------


def latest_turn(messages: list[Json]) -> tuple[str, list[str]]:
    """Return the latest prompt and the tool results since."""
    prompt = ""
    results = []
    for message in messages:
        if message["role"] == "user":
            prompt = chat_text(message)
            results = []
        elif message["role"] == "tool":
            results.append(chat_text(message))
    return prompt, results


def offered_tools(body: Json) -> list[str]:
    """Return the names of the functions that a request offers."""
    return [tool["function"]["name"] for tool in body.get("tools", []) if "function" in tool]


def working_folder(body: Json) -> Path:
    """Return the folder that the system prompt names, or "." if it names none."""
    system_prompt = chat_text(body["messages"][0])
    match = re.search(r"Current working directory: (.+)", system_prompt)
    return Path(match[1] if match else ".")


# ---- Taking a step -------------------------------------------------------------------------------


def decide(body: Json) -> Step:
    """Return what the model does next."""
    is_chatting = offered_tools(body) and body.get("tool_choice") != "none"
    if not is_chatting:
        return Step("say", side_answer(body["messages"]))
    prompt, results = latest_turn(body["messages"])
    return next_step(prompt, results)


def side_answer(messages: list[Json]) -> str:
    """Return the approval judge's verdict, which refuses `rm`, if it is asked; else a summary."""
    request = "".join(chat_text(message) for message in messages[1:])
    _, heading, action = request.rpartition("Proposed action (kind:")
    if not heading:
        return SUMMARY
    if '"rm"' in action:
        return "DENY: deletes files"
    return "ALLOW: harmless"


def tool_call(step: Step, body: Json) -> tuple[str, Json]:
    """Return the name and the arguments of the tool that a step stands for."""
    if step.verb == "shell":
        return "bash", {"command": step.rest, "description": "Run a command"}
    if step.verb == "write":
        path, content = parse_write(step)
        return "create", {"path": str(working_folder(body) / path), "file_text": content}
    if step.verb == "plan":
        return "sql", {"description": "Set the to-do list", "query": plan_query(parse_plan(step))}
    ending, arguments = parse_call(step)
    return full_tool_name(ending, offered_tools(body)), arguments


def plan_query(items: list[PlanItem]) -> str:
    """Return SQL that replaces the to-do list, which Copilot keeps in a table."""
    rows = []
    for number, item in enumerate(items, 1):
        title = item.title.replace("'", "''")
        status = "done" if item.is_done else "pending"
        rows.append(f"('t{number}', '{title}', '{status}')")
    return "DELETE FROM todos; INSERT INTO todos (id, title, status) VALUES " + ", ".join(rows)


# ---- Replying ------------------------------------------------------------------------------------


def respond(path: str, body: Json) -> Reply:
    if "messages" not in body:
        return json_reply({}, HTTPStatus.NOT_FOUND)
    step = decide(body)
    if step.verb == "limit":
        return json_reply({"error": LIMIT}, HTTPStatus.PAYMENT_REQUIRED)
    if step.verb == "say":
        return message_reply(body, {"content": step.rest}, "stop")
    name, arguments = tool_call(step, body)
    call = chat_tool_call(random_id("call_", ID_DIGITS), name, arguments)
    return message_reply(body, {"content": None, "tool_calls": [call]}, "tool_calls")


def message_reply(body: Json, fields: Json, finish_reason: str) -> Reply:
    """Return the model's message with some fields, whole or streamed as the request asks."""
    is_streamed = body.get("stream")
    message_key = "delta" if is_streamed else "message"
    message = {"role": "assistant", **fields}
    completion = {
        "id": random_id("chatcmpl-", ID_DIGITS),
        "object": "chat.completion.chunk" if is_streamed else "chat.completion",
        "created": 0,
        "model": body["model"],
        "choices": [{"index": 0, message_key: message, "finish_reason": finish_reason}],
        "usage": USAGE,
    }
    if is_streamed:
        return chat_stream(completion)
    return json_reply(completion)
