"""Gemini CLI, speaking the Gemini API's generateContent to the scripted model."""

import json
from pathlib import Path

from ..script import Step, next_step, steps

PACKAGE = "@google/gemini-cli@0.72.0"
JSON = "application/json"
SETTINGS = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "model": {"name": "gemini-2.5-pro"},  # a fixed model skips the router; only 2.x has write_todos
    "privacy": {"usageStatisticsEnabled": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "telemetry": {"enabled": False},
}
DAILY = {
    "@type": "type.googleapis.com/google.rpc.QuotaFailure",
    "violations": [{"quotaId": "RequestsPerDay"}],
}
LIMIT = {
    "error": {
        "code": 429,
        "status": "RESOURCE_EXHAUSTED",
        "message": "Quota exceeded.",
        "details": [DAILY],
    }
}


def configure(home: Path, url: str) -> dict[str, str]:
    """Folder trust stays on, as users have it; the .env is read only in a trusted folder."""
    folder = home / ".gemini"
    folder.mkdir(exist_ok=True)
    (folder / ".env").write_text(f"GEMINI_API_KEY=dummy\nGOOGLE_GEMINI_BASE_URL={url}\n")
    settings = folder / "settings.json"
    if not settings.exists():
        settings.write_text(json.dumps(SETTINGS, indent=2))
    return {"GEMINI_API_KEY": "dummy"}  # so an untrusted folder fails on trust, not on the key


def turn(contents: list[dict]) -> tuple[str, list[str]]:
    """The latest prompt and the tool results since."""
    prompt, results = "", []
    for parts in (content["parts"] for content in contents if content["role"] == "user"):
        for response in (
            part["functionResponse"]["response"] for part in parts if "functionResponse" in part
        ):
            results.append(str(response.get("output", response.get("error", ""))))
        # Hooks and @files add parts.
        if texts := [part["text"] for part in parts if "text" in part]:
            prompt, results = next(filter(steps, reversed(texts)), ""), []
    return prompt, results


def call(step: Step, tools: list[str]) -> dict:
    head, _, tail = step.rest.partition(" ")
    if step.verb == "shell":
        return {"name": "run_shell_command", "args": {"command": step.rest}}
    if step.verb == "write":
        return {"name": "write_file", "args": {"file_path": head, "content": tail + "\n"}}
    if step.verb == "plan":
        items = (item.strip() for item in step.rest.split("|"))
        todos = [
            {
                "description": item.removeprefix("x "),
                "status": "completed" if item[:2] == "x " else "pending",
            }
            for item in items
        ]
        return {"name": "write_todos", "args": {"todos": todos}}
    return {
        "name": next((name for name in tools if name.endswith(head)), head),
        "args": json.loads(tail or "{}"),
    }


def respond(path: str, body: dict) -> tuple[int, str, bytes]:
    if ":countTokens" in path:
        return 200, JSON, b'{"totalTokens": 100}'
    tools = [
        tool["name"]
        for group in body.get("tools", [])
        for tool in group.get("functionDeclarations", [])
    ]
    step = (
        next_step(*turn(body["contents"])) if tools else Step("say", "Summary of the chat so far.")
    )
    if step.verb == "limit":
        return 429, JSON, json.dumps(LIMIT).encode()
    part = {"text": step.rest} if step.verb == "say" else {"functionCall": call(step, tools)}
    tokens = len(json.dumps(body)) // 4
    reply = json.dumps(
        {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
            "usageMetadata": {
                "promptTokenCount": tokens,
                "candidatesTokenCount": 10,
                "totalTokenCount": tokens + 10,
            },
        }
    )
    if ":stream" in path:
        return 200, "text/event-stream", f"data: {reply}\n\n".encode()
    return 200, JSON, reply.encode()
