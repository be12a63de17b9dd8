"""Claude Code: the Messages API.

A deferred tool is loaded with ToolSearch first, as a real model must do. Auto mode's safety check
is answered here too: it blocks an action that contains the word RISKY and allows any other.
"""

from __future__ import annotations

import json
import re
import uuid
from pathlib import Path

from ..script import QUOTA, Step, next_step

PACKAGE = "@anthropic-ai/claude-code@2.1.358"
EXTRA = "toolu_extra"  # id prefix of the calls that do not count as a line of the script


def merge(path: Path, **values) -> None:
    config = json.loads(path.read_text()) if path.exists() else {}
    for key, value in values.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config, indent=2))


def configure(home: Path, url: str) -> dict[str, str]:
    scratch = home / ".cache/claude-tmp"
    scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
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


def blocks(content: str | list[dict]) -> list[dict]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text(content: str | list[dict]) -> str:
    return "\n".join(block["text"] for block in blocks(content) if block["type"] == "text")


def turn(messages: list[dict]) -> tuple[str, list[str]]:
    """The latest prompt and the tool results since."""
    prompt, results = "", []
    for block in (block for m in messages if m["role"] == "user" for block in blocks(m["content"])):
        if block["type"] == "text" and not block["text"].startswith(
            ("<system-reminder>", "Tool loaded")
        ):
            prompt, results = block["text"], []
        elif block["type"] == "tool_result" and not block["tool_use_id"].startswith(EXTRA):
            results.append(text(block.get("content", "")))
    return prompt, results


def calls(step: Step, history: str) -> list[tuple[str, dict]]:
    head, _, tail = step.rest.partition(" ")
    if step.verb == "shell":
        return [("Bash", {"command": step.rest})]
    if step.verb == "write":
        folder = re.findall(
            r"Primary working directory: (.+?)(?: \(was .*)?$", history, re.MULTILINE
        )[-1]
        return [("Write", {"file_path": str(Path(folder, head)), "content": tail + "\n"})]
    if step.verb == "plan":
        items = [item.strip() for item in step.rest.split("|")]
        first = len(re.findall(r"Task #\d+ created", history)) + 1
        made = [
            ("TaskCreate", dict.fromkeys(("subject", "description"), item.removeprefix("x ")))
            for item in items
        ]
        done = [str(number) for number, item in enumerate(items, first) if item.startswith("x ")]
        return made + [("TaskUpdate", {"taskId": number, "status": "completed"}) for number in done]
    return [(head, json.loads(tail or "{}"))]


def use(name: str, arguments: dict, counts: bool) -> dict:
    return {
        "type": "tool_use",
        "id": f"{'toolu' if counts else EXTRA}_{uuid.uuid4().hex[:20]}",
        "name": name,
        "input": arguments,
    }


def act(step: Step, body: dict) -> list[dict]:
    if step.verb == "say":
        return blocks(step.rest)
    parts = [block for m in body["messages"] for block in blocks(m["content"])]
    history = "\n".join(
        [
            text(body["system"]),
            *(part.get("text") or text(part.get("content", "")) for part in parts),
        ]
    )
    loaded = [tool["name"] for tool in body["tools"]]
    known = loaded + re.findall(r"^(?:mcp__[\w-]+|[A-Z]\w+)$", history, re.MULTILINE)
    wanted = [
        (next((n for n in known if n.endswith(name)), name), arguments)
        for name, arguments in calls(step, history)
    ]
    if deferred := sorted({name for name, _ in wanted if name in known and name not in loaded}):
        return [use("ToolSearch", {"query": "select:" + ",".join(deferred)}, counts=False)]
    return [
        use(name, arguments, counts=number == len(wanted))
        for number, (name, arguments) in enumerate(wanted, 1)
    ]


def verdict(call: dict) -> dict:
    if "RISKY" in json.dumps(call["input"]):
        return {"type": "evaluated", "outcome": "flagged", "explanation": "Marked as risky"}
    return {"type": "evaluated", "outcome": "not_flagged"}


def reply(body: dict, content: list[dict]) -> tuple[int, str, bytes]:
    verdicts = {block["id"]: verdict(block) for block in content if block["type"] == "tool_use"}
    stop: dict = {"stop_reason": "tool_use" if verdicts else "end_turn"}
    if body.get("safeguards"):
        stop["safeguard_results"] = [
            {"type": "dangerous_tool_use", "status": {"type": "available", "tool_uses": verdicts}}
        ]
    usage = {"input_tokens": 100, "output_tokens": 20}
    message = {
        "id": f"msg_{uuid.uuid4().hex[:24]}",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "usage": usage,
    }
    if not body.get("stream"):
        return 200, "application/json", json.dumps(message | stop | {"content": content}).encode()
    events = [{"type": "message_start", "message": message | {"content": []}}]
    for index, block in enumerate(content):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty, delta = (
                {"input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
            )
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return (
        200,
        "text/event-stream",
        "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode(),
    )


def error(status: int, kind: str, message: str) -> tuple[int, str, bytes]:
    return (
        status,
        "application/json",
        json.dumps({"type": "error", "error": {"type": kind, "message": message}}).encode(),
    )


def subscribe(home: Path) -> None:
    """Log in as on a subscription, the only kind of login that reads the quota's headers."""
    login = {"ANTHROPIC_AUTH_TOKEN": "", "CLAUDE_CODE_OAUTH_TOKEN": "dummy"}
    merge(home / ".claude/settings.json", env=login)


def quota_headers(status: int) -> dict[str, str]:
    share = 1.0 if status == 429 else QUOTA["used"] / 100
    state = "rejected" if status == 429 else "allowed_warning" if share >= 0.9 else "allowed"
    values = {
        "status": state,
        "reset": QUOTA["resets"],
        "representative-claim": "five_hour",
        "5h-status": state,
        "5h-utilization": share,
        "5h-reset": QUOTA["resets"],
        "7d-utilization": 0.31,
        "7d-reset": QUOTA["resets"] + 300_000,
    }
    return {f"anthropic-ratelimit-unified-{key}": str(value) for key, value in values.items()}


def respond(path: str, body: dict) -> tuple[int, str, bytes]:
    if path.partition("?")[0] != "/v1/messages":
        return error(404, "not_found_error", "Not found")
    if not body.get("tools"):  # a side request, such as naming the chat
        return reply(body, blocks('{"title": "Scripted chat"}'))
    step = next_step(*turn(body["messages"]))
    if step.verb == "limit":
        return error(429, "rate_limit_error", "You have reached your usage limit.")
    return reply(body, act(step, body))
