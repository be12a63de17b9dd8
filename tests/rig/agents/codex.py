"""OpenAI Codex CLI, over the Responses API.

Codex's default models reach every tool from JavaScript passed to one `exec` tool; `-m gpt-5.5`
calls tools directly, finding MCP tools with `tool_search`. Scripts work the same on both.
The reviewer behind `--approve-for-me` denies an action that has the word "forbidden" in it and
allows the rest. Only actions that need approval reach it, such as:

    @call exec_command {"cmd": "echo forbidden", "sandbox_permissions": "require_escalated"}

In Plan mode, `@say <proposed_plan>TEXT</proposed_plan>` proposes a plan.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from ..script import QUOTA, Step, next_step, steps
from .common import (
    SUMMARY,
    TITLE,
    WEEK_RESETS_LATER_BY,
    Json,
    Reply,
    event_stream,
    json_reply,
    named_event,
    parse_call,
    parse_plan,
    parse_write,
    random_id,
)

PACKAGE = "@openai/codex@0.177.3"
BUILT_IN_TOOLS = ("exec_command", "apply_patch", "update_plan")
ID_DIGITS = 12
COMMAND_WAIT_MS = 30_000
SCRIPT_WAIT_MS = 3_600_000
MOST_TOOLS_FOUND = 50
ALL_USED_PERCENT = 100
FIVE_HOURS_IN_MINUTES = 5 * 60
WEEK_IN_MINUTES = 7 * 24 * 60
LIMIT = {
    "type": "usage_limit_reached",
    "message": "Limit reached",
    "plan_type": "plus",
    "resets_at": 1893456000,
}
USAGE = {
    "input_tokens": 1200,
    "input_tokens_details": {"cached_tokens": 200},
    "output_tokens": 34,
    "total_tokens": 1234,
}
THOUGHT = {
    "type": "reasoning",
    "summary": [{"type": "summary_text", "text": "Next step."}],
    "encrypted_content": "cmln",
}


# ---- Settings ------------------------------------------------------------------------------------


def configure(home: Path, url: str) -> dict[str, str]:
    """Rewrite the rig's own top-level keys in config.toml and keep every other line."""
    ours = {
        "model_provider": '"rig"',
        "model_providers.rig": f'{{ name = "rig", base_url = "{url}/v1" }}',
        "tools.update_plan.enabled": "true",  # off by default
        # Wait for MCP servers; the default gives up after a second.
        "mcp_optional_startup_grace_ms": "0",
        "check_for_update_on_startup": "false",
        "analytics.enabled": "false",
    }
    config = home / ".codex" / "config.toml"
    config.parent.mkdir(exist_ok=True)
    old_text = config.read_text() if config.exists() else ""
    lines = [f"{key} = {value}\n" for key, value in ours.items()]
    for line in old_text.splitlines(keepends=True):
        key = line.partition("=")[0].strip()
        if key not in ours:
            lines.append(line)
    config.write_text("".join(lines))
    return {}


# ---- Reading a request ---------------------------------------------------------------------------


class Prompt(NamedTuple):
    """Words for the model from the user, a parent agent or Codex, and their place in the input."""

    position: int
    text: str


def text_of(content: str | list[Json]) -> str:
    """Return the text of an item's content or output, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text") or part.get("encrypted_content", "") for part in content)


def is_task(item: Json) -> bool:
    """Return whether an item is the prompt that a parent hands to its sub-agent."""
    return item["type"] == "agent_message" and "Message Type: NEW_TASK" in text_of(item["content"])


def prompts_in(items: list[Json]) -> list[Prompt]:
    prompts = []
    for position, item in enumerate(items):
        if item.get("role") == "user" or is_task(item):
            prompts.append(Prompt(position, text_of(item["content"])))
    return prompts


def latest_prompt(prompts: list[Prompt]) -> Prompt:
    """Return the one to follow, or an empty one. Codex's own, in tags, count if they hold steps."""
    for prompt in reversed(prompts):
        if not prompt.text.startswith("<") or steps(prompt.text):
            return prompt
    return Prompt(0, "")


def tool_results(items: list[Json]) -> list[str]:
    """Return what each tool gave back, without the heading that Codex puts before it."""
    results = []
    for item in items:
        # A goal's objective comes as an output that answers no call.
        if item["type"].endswith("call_output") and item.get("call_id"):
            output = text_of(item["output"])
            results.append(output.split("Output:\n", 1)[-1].strip())
    return results


def offered_tools(body: Json) -> list[Json]:
    """Return the tools of a request and those that its items add, each with its namespace."""
    tools = []
    for source in (body, *body["input"]):
        tools.extend(flatten_tools(source.get("tools") or []))
    return tools


def flatten_tools(tools: list[Json], namespace: str | None = None) -> Iterator[Json]:
    """Yield each tool that has a name, with its namespace. "functions" counts as none."""
    for tool in tools:
        if tool["type"] == "namespace":
            inner_namespace = None if tool["name"] == "functions" else tool["name"]
            yield from flatten_tools(tool["tools"], inner_namespace)
        elif "name" in tool:
            yield {**tool, "namespace": namespace}


# ---- Taking a step -------------------------------------------------------------------------------


def next_item(body: Json) -> Json | None:
    """Return the model's next output item, or None when the usage limit is spent."""
    items = body["input"]
    prompts = prompts_in(items)
    client_metadata = body.get("client_metadata", {})
    turn = json.loads(client_metadata.get("x-codex-turn-metadata", "{}"))
    if turn.get("request_kind") == "compaction":
        return say(SUMMARY)
    if turn.get("thread_source") == "thread_title":
        return say(json.dumps({"title": TITLE}))
    if turn.get("thread_source") == "guardian_review":
        return say(json.dumps(review(prompts[-1].text)))

    prompt = latest_prompt(prompts)
    step = next_step(prompt.text, tool_results(items[prompt.position :]))
    if step.verb == "limit":
        return None
    if step.verb == "say":
        return say(step.rest)
    name, tool_input = tool_call(step)
    return reach_tool(name, tool_input, body)


def say(text: str) -> Json:
    """Return an item that ends the turn with some text."""
    text = re.sub(r"</?proposed_plan>", r"\n\g<0>\n", text)  # each tag needs a line of its own
    return {
        "type": "message",
        "role": "assistant",
        "phase": "final_answer",
        "content": [{"type": "output_text", "text": text}],
    }


def review(request: str) -> Json:
    """Return the reviewer's verdict on the last action in a request for approval."""
    action = request.rpartition("APPROVAL REQUEST START")[2]
    if "forbidden" in action:
        verdict = {"risk_level": "high", "outcome": "deny"}
    else:
        verdict = {"risk_level": "low", "outcome": "allow"}
    return {**verdict, "user_authorization": "unknown", "rationale": "Scripted review."}


def tool_call(step: Step) -> tuple[str, Json | str]:
    """Return the name, or its ending, and the input of the tool that a step stands for."""
    if step.verb == "shell":
        return "exec_command", {"cmd": step.rest, "yield_time_ms": COMMAND_WAIT_MS}
    if step.verb == "write":
        path, content = parse_write(step)
        return "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{content}*** End Patch\n"
    if step.verb == "plan":
        plan = [{"step": item.title, "status": item.status} for item in parse_plan(step)]
        return "update_plan", {"plan": plan}
    return parse_call(step)


def reach_tool(name: str, tool_input: Json | str, body: Json) -> Json:
    """Return an item that calls a tool: directly if it is offered, else from JavaScript.

    Where neither can be done, the item searches for the tool, or says that a search has failed.
    """
    tools = offered_tools(body)
    for tool in tools:
        if tool["name"].endswith(name):
            return direct_call(tool, tool_input)
    if any(tool["name"] == "exec" for tool in tools):
        return javascript_call(name, tool_input)
    items = body["input"]
    if items[-1]["type"] == "tool_search_output":
        return say(f"no tool ends in {name}")
    return search_call(name, items)


def direct_call(tool: Json, tool_input: Json | str) -> Json:
    """Return an item that calls an offered tool. A custom tool takes its input as it is."""
    address = {
        "call_id": random_id("call_", ID_DIGITS),
        "name": tool["name"],
        "namespace": tool["namespace"],
    }
    if tool["type"] == "custom":
        return {"type": "custom_tool_call", "input": tool_input, **address}
    arguments = json.dumps(tool_input, ensure_ascii=False)
    return {"type": "function_call", "arguments": arguments, **address}


def javascript_call(name: str, tool_input: Json | str) -> Json:
    """Return an item that has `exec` call a tool and print its result."""
    if name in BUILT_IN_TOOLS:
        function = f"tools.{name}"
    else:
        function = f'tools[ALL_TOOLS.find(t => t.name.endsWith("{name}")).name]'
    options = json.dumps({"yield_time_ms": SCRIPT_WAIT_MS})
    argument = json.dumps(tool_input, ensure_ascii=False)
    code = (
        f"// @exec: {options}\n"
        f"const r = await {function}({argument});\n"
        'text(r?.content?.map(part => part.text).join("\\n") ?? r?.output ?? r);'
    )
    call_id = random_id("call_", ID_DIGITS)
    return {"type": "custom_tool_call", "name": "exec", "input": code, "call_id": call_id}


def search_call(name: str, items: list[Json]) -> Json:
    """Return an item that searches for a tool, and for all of MCP's that the chat has named."""
    mentioned = set(re.findall(r"mcp__(\w+)", json.dumps(items)))
    query = " ".join([name, *sorted(mentioned)])
    return {
        "type": "tool_search_call",
        "execution": "client",
        "arguments": {"query": query, "limit": MOST_TOOLS_FOUND},
        "call_id": random_id("call_", ID_DIGITS),
    }


# ---- Replying ------------------------------------------------------------------------------------


def respond(path: str, body: Json) -> Reply:
    """Return a stream of one thought and the model's next item, or an error."""
    if not path.endswith("/responses"):
        return json_reply({}, HTTPStatus.NOT_FOUND)
    item = next_item(body)
    if item is None:
        return json_reply({"error": LIMIT}, HTTPStatus.TOO_MANY_REQUESTS)
    response = {"id": random_id("resp_", ID_DIGITS)}
    events = [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": THOUGHT},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {**response, "usage": USAGE}},
    ]
    return event_stream(*map(named_event, events))


def quota_headers(status: HTTPStatus) -> dict[str, str]:
    """Return the headers that report QUOTA; on a refusal, they say that all of it is used."""
    is_refused = status == HTTPStatus.TOO_MANY_REQUESTS
    values = {
        "primary-used-percent": ALL_USED_PERCENT if is_refused else QUOTA["used"],
        "primary-window-minutes": FIVE_HOURS_IN_MINUTES,
        "primary-reset-at": QUOTA["resets"],
        "secondary-used-percent": 31,
        "secondary-window-minutes": WEEK_IN_MINUTES,
        "secondary-reset-at": QUOTA["resets"] + WEEK_RESETS_LATER_BY,
    }
    return {f"x-codex-{key}": str(value) for key, value in values.items()}
