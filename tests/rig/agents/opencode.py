"""OpenCode, through an OpenAI-compatible chat provider, which serves Kilo and pi too.

OpenCode 1.x retries a 429 five times with backoff, so @limit takes over a minute to end a run.
"""

import platform
import time
from http import HTTPStatus
from pathlib import Path

from ..script import Step, next_step, steps
from .common import (
    TITLE,
    Json,
    PlanItem,
    Reply,
    chat_stream,
    chat_text,
    chat_tool_call,
    json_reply,
    parse_call,
    parse_plan,
    parse_write,
    random_id,
    write_json,
)

PLATFORM = "linux-arm64" if platform.machine() == "aarch64" else "linux-x64"
PACKAGE = "opencode-ai@1.19.5"
# The program of 2.x alone, since its command has the same name.
PACKAGE_2 = f"@opencode/cli-{PLATFORM}@2.2.5"
PROGRAM_2 = f"@opencode/cli-{PLATFORM}/bin/opencode"
ID_DIGITS = 24
LIMIT = {
    "message": "You exceeded your current quota.",
    "type": "insufficient_quota",
    "code": "insufficient_quota",
}
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}
# 2.x does not wait for an MCP server. It tells the model of one that is late, in the user's role.
NOTICE = "<system-update>"
# Until then the model stalls by calling a tool that is not there, which is no step of its script.
STALL = "wait_for_the_server"
STALL_SECONDS = 0.25
MOST_STALLS = 40


# ---- Settings ------------------------------------------------------------------------------------


def configure(home: Path, url: str) -> dict[str, str]:
    """Write config.json, which OpenCode merges under the opencode.json(c) that users edit."""
    write_config(home / ".config/opencode/config.json", url)
    return {
        "OPENCODE_DISABLE_MODELS_FETCH": "1",  # optional: skips a download that would fail
        "npm_config_offline": "true",  # or with any plugin it waits 100 s for an npm install
    }


def write_config(path: Path, url: str) -> None:
    """Write settings in which the scripted model is the only one."""
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "dummy"},
        "models": {"scripted": {"limit": {"context": 200_000, "output": 8_000}}},
    }
    config = {
        "provider": {"rig": provider},
        "enabled_providers": ["rig"],
        "model": "rig/scripted",
        "autoupdate": False,
    }
    write_json(path, config)


# ---- Reading a request ---------------------------------------------------------------------------


def latest_turn(messages: list[Json]) -> tuple[str, list[str]]:
    """Return the latest prompt and the tool results since, those of stalls among them."""
    messages = [message for message in messages if not chat_text(message).startswith(NOTICE)]
    start = prompt_position(messages)
    prompt = chat_text(messages[start])
    # `opencode run` quotes a prompt given as an argument.
    if prompt.startswith('"') and prompt.endswith('"'):
        prompt = prompt[1:-1].replace('\\"', '"')
    results = [chat_text(message) for message in messages[start:] if message["role"] == "tool"]
    return prompt, results


def prompt_position(messages: list[Json]) -> int:
    """Return the index of the latest prompt. A hook's words follow it, also in the user's role."""
    from_user = [index for index, message in enumerate(messages) if message["role"] == "user"]
    position = from_user[-1]
    while position - 1 in from_user and not steps(chat_text(messages[position])):
        position -= 1
    return position


def offered_tools(body: Json) -> dict[str, Json]:
    """Return the parameters of each tool in a request, by its name."""
    offered = {}
    for tool in body["tools"]:
        function = tool["function"]
        offered[function["name"]] = function["parameters"].get("properties", {})
    return offered


def awaits_server(body: Json) -> bool:
    """Return whether this is 2.x, whose `read` takes a `path`, and it lacks acm's tools."""
    offered = offered_tools(body)
    is_version_2 = "path" in offered.get("read", ())
    has_acm = any(name.startswith("acm_") for name in offered)
    return is_version_2 and not has_acm


# ---- Taking a step -------------------------------------------------------------------------------


def decide(body: Json) -> Step:
    """Return what the model does next: a step of its script, or a stall before a @call."""
    if not body.get("tools"):  # a request for a title or a summary
        return Step("say", TITLE)
    prompt, results = latest_turn(body["messages"])
    scripted_results = [result for result in results if STALL not in result]
    stalls = len(results) - len(scripted_results)
    step = next_step(prompt, scripted_results)
    if step.verb == "call" and awaits_server(body) and stalls < MOST_STALLS:
        time.sleep(STALL_SECONDS)
        return Step("call", STALL)
    return step


def tool_call(step: Step, body: Json) -> tuple[str, Json]:
    """Return the name and the arguments of the tool that a step stands for.

    The agents' own tools differ in their names and parameters, so it goes by those offered.
    """
    offered = offered_tools(body)
    if step.verb == "shell":
        name = "bash" if "bash" in offered else "shell"
        return name, {"command": step.rest}
    if step.verb == "write":
        path, content = parse_write(step)
        path_key = "filePath" if "filePath" in offered.get("write", ()) else "path"
        return "write", {path_key: path, "content": content}
    if step.verb == "plan":
        return "todowrite", {"todos": [as_todo(item) for item in parse_plan(step)]}
    ending, arguments = parse_call(step)
    matches = [name for name in offered if name.endswith(ending)]
    shortest = min(matches, key=len, default=ending)
    return shortest, arguments


def as_todo(item: PlanItem) -> Json:
    return {"content": item.title, "status": item.status, "priority": "medium"}


# ---- Replying ------------------------------------------------------------------------------------


def respond(path: str, body: Json) -> Reply:
    if not path.endswith("/chat/completions"):
        return json_reply({}, HTTPStatus.NOT_FOUND)
    step = decide(body)
    if step.verb == "limit":
        return json_reply({"error": LIMIT}, HTTPStatus.TOO_MANY_REQUESTS)
    if step.verb == "say":
        return message_reply({"content": step.rest}, "stop")
    name, arguments = tool_call(step, body)
    call = chat_tool_call(random_id("call_", ID_DIGITS), name, arguments)
    return message_reply({"tool_calls": [call]}, "tool_calls")


def message_reply(fields: Json, finish_reason: str) -> Reply:
    """Return the model's message with some fields, streamed."""
    delta = {"role": "assistant", **fields}
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return chat_stream({"choices": [choice], "usage": USAGE})
