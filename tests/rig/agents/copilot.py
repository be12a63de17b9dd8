"""GitHub Copilot CLI with its own provider: the scripted model, over OpenAI chat completions."""

import json
import re
import uuid
from pathlib import Path

from .. import PREFIX
from ..script import Step, next_step

PACKAGE = "@github/copilot@1.0.102"
JSON = "application/json"
LIMIT = {"error": {"message": "You have no quota left.", "code": "quota_exceeded"}}


def configure(home: Path, url: str) -> dict[str, str]:
    folder = home / ".copilot"
    folder.mkdir(exist_ok=True)
    providers = {
        "providers": [{"name": "rig", "type": "openai", "baseUrl": f"{url}/v1", "apiKey": "dummy"}],
        "models": [{"id": "scripted", "provider": "rig"}],
    }
    (folder / "providers.json").write_text(json.dumps(providers, indent=2))
    settings = folder / "settings.json"
    if not settings.exists():
        settings.write_text(json.dumps({"model": "rig/scripted", "autoUpdate": False}, indent=2))
    # The binary unpacks 235 MB on first start: do that once, not once per home.
    return {"COPILOT_OFFLINE": "true", "COPILOT_PKG_CACHE_HOME": str(PREFIX / "copilot-cache")}


def text(message: dict) -> str:
    content = message.get("content") or ""
    return (
        content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
    )


def turn(messages: list[dict]) -> tuple[str, list[str]]:
    """The latest prompt and the tool results since."""
    prompt, results = "", []
    for message in messages:
        if message["role"] == "user":
            prompt, results = text(message), []
        elif message["role"] == "tool":
            results.append(text(message))
    return prompt, results


def todo(number: int, item: str) -> str:
    title = item.removeprefix("x ").replace("'", "''")
    return f"('t{number}', '{title}', '{'done' if item[:2] == 'x ' else 'pending'}')"


def call(step: Step, tools: list[str], cwd: Path) -> tuple[str, dict]:
    head, _, tail = step.rest.partition(" ")
    if step.verb == "shell":
        return "bash", {"command": step.rest, "description": "Run a command"}
    if step.verb == "write":
        return "create", {"path": str(cwd / head), "file_text": tail + "\n"}
    if step.verb == "plan":
        rows = ", ".join(
            todo(number, item.strip()) for number, item in enumerate(step.rest.split("|"), 1)
        )
        query = f"DELETE FROM todos; INSERT INTO todos (id, title, status) VALUES {rows}"
        return "sql", {"description": "Set the to-do list", "query": query}
    return next((name for name in tools if name.endswith(head)), head), json.loads(tail or "{}")


def aside(messages: list[dict]) -> Step:
    """Answer a request that is not a chat turn: the approval judge (refusing `rm`) or a summary."""
    _, judging, action = "".join(map(text, messages[1:])).rpartition("Proposed action (kind:")
    if judging:
        return Step("say", "DENY: deletes files" if '"rm"' in action else "ALLOW: harmless")
    return Step("say", "Summary of the chat so far.")


def respond(path: str, body: dict) -> tuple[int, str, bytes]:
    if "messages" not in body:
        return 404, JSON, b"{}"
    tools = [tool["function"]["name"] for tool in body.get("tools", []) if "function" in tool]
    chatting = tools and body.get("tool_choice") != "none"
    step = next_step(*turn(body["messages"])) if chatting else aside(body["messages"])
    if step.verb == "limit":
        return 402, JSON, json.dumps(LIMIT).encode()
    message, reason = {"role": "assistant", "content": step.rest}, "stop"
    if step.verb != "say":
        cwd = re.search(r"Current working directory: (.+)", text(body["messages"][0]))
        name, arguments = call(step, tools, Path(cwd[1] if cwd else "."))
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [
            {
                "index": 0,
                "id": f"call_{uuid.uuid4().hex[:12]}",
                "type": "function",
                "function": function,
            }
        ]
        message, reason = {"role": "assistant", "content": None, "tool_calls": calls}, "tool_calls"
    reply = json.dumps(
        {
            "id": f"chatcmpl-{uuid.uuid4().hex[:12]}",
            "object": "chat.completion.chunk" if body.get("stream") else "chat.completion",
            "created": 0,
            "model": body["model"],
            "choices": [
                {
                    "index": 0,
                    "delta" if body.get("stream") else "message": message,
                    "finish_reason": reason,
                }
            ],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
        }
    )
    if body.get("stream"):
        return 200, "text/event-stream", f"data: {reply}\n\ndata: [DONE]\n\n".encode()
    return 200, JSON, reply.encode()
