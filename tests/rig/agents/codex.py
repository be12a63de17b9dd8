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
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..script import QUOTA, Step, next_step, steps

PACKAGE = "@openai/codex@0.177.3"
Json = dict[str, Any]
BUILT_IN = ("exec_command", "apply_patch", "update_plan")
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
    old = config.read_text().splitlines(keepends=True) if config.exists() else []
    kept = [line for line in old if line.partition("=")[0].strip() not in ours]
    config.write_text("".join([f"{key} = {value}\n" for key, value in ours.items()] + kept))
    return {}


def text_of(content: str | list[Json]) -> str:
    return (
        content
        if isinstance(content, str)
        else "\n".join(p.get("text") or p.get("encrypted_content", "") for p in content)
    )


def is_task(item: Json) -> bool:
    """Whether `item` is the prompt that a parent hands to its sub-agent."""
    return item["type"] == "agent_message" and "Message Type: NEW_TASK" in text_of(item["content"])


def offered(tools: list[Json], namespace: str | None = None) -> Iterator[Json]:
    for tool in tools:
        if tool["type"] == "namespace":
            yield from offered(tool["tools"], None if tool["name"] == "functions" else tool["name"])
        elif "name" in tool:
            yield {**tool, "namespace": namespace}


def wanted(step: Step) -> tuple[str, Json | str]:
    """The tool name and input that a step stands for."""
    head, _, tail = step.rest.partition(" ")
    if step.verb == "shell":
        return "exec_command", {"cmd": step.rest, "yield_time_ms": 30000}
    if step.verb == "write":
        return "apply_patch", f"*** Begin Patch\n*** Add File: {head}\n+{tail}\n*** End Patch\n"
    if step.verb == "plan":
        items = [item.strip() for item in step.rest.split("|")]
        status = {True: "completed", False: "pending"}
        return "update_plan", {
            "plan": [
                {"step": i.removeprefix("x "), "status": status[i.startswith("x ")]} for i in items
            ]
        }
    return head, json.loads(tail or "{}")


def call(name: str, value: Json | str, body: Json) -> Json:
    """Call the tool directly if it is offered, else from JavaScript, else search for it first."""
    items = body["input"]
    tools = list(offered([tool for source in (body, *items) for tool in source.get("tools") or []]))
    argument = json.dumps(value, ensure_ascii=False)
    ids = {"call_id": f"call_{uuid.uuid4().hex[:12]}"}
    for tool in tools:
        if tool["name"].endswith(name):
            ids |= {"name": tool["name"], "namespace": tool["namespace"]}
            if tool["type"] == "custom":
                return {"type": "custom_tool_call", "input": value, **ids}
            return {"type": "function_call", "arguments": argument, **ids}
    if any(tool["name"] == "exec" for tool in tools):
        member = (
            f".{name}"
            if name in BUILT_IN
            else f'[ALL_TOOLS.find(t => t.name.endsWith("{name}")).name]'
        )
        code = (
            '// @exec: {"yield_time_ms": 3600000}\n'
            f"const r = await tools{member}({argument});\n"
            'text(r?.content?.map(part => part.text).join("\\n") ?? r?.output ?? r);'
        )
        return {"type": "custom_tool_call", "name": "exec", "input": code, **ids}
    if items[-1]["type"] == "tool_search_output":
        return say(f"no tool ends in {name}")
    query = " ".join([name, *sorted(set(re.findall(r"mcp__(\w+)", json.dumps(items))))])
    return {
        "type": "tool_search_call",
        "execution": "client",
        "arguments": {"query": query, "limit": 50},
        **ids,
    }


def say(text: str) -> Json:
    text = re.sub(r"</?proposed_plan>", r"\n\g<0>\n", text)  # each tag needs a line of its own
    return {
        "type": "message",
        "role": "assistant",
        "phase": "final_answer",
        "content": [{"type": "output_text", "text": text}],
    }


def answer(body: Json) -> Json | None:
    """The model's next output item, or None when the usage limit is spent."""
    items = body["input"]
    asks = [
        (at, text_of(i["content"]))
        for at, i in enumerate(items)
        if i.get("role") == "user" or is_task(i)
    ]
    turn = json.loads(body.get("client_metadata", {}).get("x-codex-turn-metadata", "{}"))
    if turn.get("request_kind") == "compaction":
        return say("Summary of the chat so far.")
    if turn.get("thread_source") == "thread_title":
        return say('{"title": "Scripted chat"}')
    if turn.get("thread_source") == "guardian_review":
        denied = "forbidden" in asks[-1][1].rpartition("APPROVAL REQUEST START")[2]
        verdict = (
            {"risk_level": "high", "outcome": "deny"}
            if denied
            else {"risk_level": "low", "outcome": "allow"}
        )
        return say(
            json.dumps(
                {**verdict, "user_authorization": "unknown", "rationale": "Scripted review."}
            )
        )
    at, prompt = next(
        (ask for ask in reversed(asks) if not ask[1].startswith("<") or steps(ask[1])), (0, "")
    )
    # A goal's objective comes as an output that answers no call.
    answers = [i for i in items[at:] if i["type"].endswith("call_output") and i.get("call_id")]
    outputs = [text_of(i["output"]) for i in answers]
    step = next_step(prompt, [output.split("Output:\n", 1)[-1].strip() for output in outputs])
    if step.verb == "limit":
        return None
    return say(step.rest) if step.verb == "say" else call(*wanted(step), body)


def quota_headers(status: int) -> dict[str, str]:
    values = {
        "primary-used-percent": 100 if status == 429 else QUOTA["used"],
        "primary-window-minutes": 300,
        "primary-reset-at": QUOTA["resets"],
        "secondary-used-percent": 31,
        "secondary-window-minutes": 10080,
        "secondary-reset-at": QUOTA["resets"] + 300_000,
    }
    return {f"x-codex-{key}": str(value) for key, value in values.items()}


def respond(path: str, body: Json) -> tuple[int, str, bytes]:
    if not path.endswith("/responses"):
        return 404, "application/json", b"{}"
    item = answer(body)
    if item is None:
        return 429, "application/json", json.dumps({"error": LIMIT}).encode()
    thought = {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "Next step."}],
        "encrypted_content": "cmln",
    }
    response = {"id": f"resp_{uuid.uuid4().hex[:12]}"}
    events = [
        {"type": "response.created", "response": response},
        *({"type": "response.output_item.done", "item": one} for one in (thought, item)),
        {"type": "response.completed", "response": {**response, "usage": USAGE}},
    ]
    return (
        200,
        "text/event-stream",
        "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode(),
    )
