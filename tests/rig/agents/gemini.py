"""Gemini CLI, speaking the Gemini API's generateContent to the scripted model."""

import json
from http import HTTPStatus
from pathlib import Path

from ..script import Step, next_step, steps
from .common import (
    SUMMARY,
    Json,
    Reply,
    data_event,
    event_stream,
    full_tool_name,
    json_reply,
    parse_call,
    parse_plan,
    parse_write,
    write_json,
)

PACKAGE = "@google/gemini-cli@0.72.0"
CHARACTERS_PER_TOKEN = 4
ANSWER_TOKENS = 10
SETTINGS = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "model": {"name": "gemini-2.5-pro"},  # a fixed model skips the router; only 2.x has write_todos
    "privacy": {"usageStatisticsEnabled": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "telemetry": {"enabled": False},
}
DAILY_QUOTA_FAILURE = {
    "@type": "type.googleapis.com/google.rpc.QuotaFailure",
    "violations": [{"quotaId": "RequestsPerDay"}],
}
LIMIT = {
    "code": HTTPStatus.TOO_MANY_REQUESTS,
    "status": "RESOURCE_EXHAUSTED",
    "message": "Quota exceeded.",
    "details": [DAILY_QUOTA_FAILURE],
}


def configure(home: Path, url: str) -> dict[str, str]:
    """Write its .env, and its settings unless it has some. Return its variables.

    Folder trust stays on, as users have it; the .env is read only in a trusted folder.
    """
    folder = home / ".gemini"
    folder.mkdir(exist_ok=True)
    (folder / ".env").write_text(f"GEMINI_API_KEY=dummy\nGOOGLE_GEMINI_BASE_URL={url}\n")
    settings = folder / "settings.json"
    if not settings.exists():
        write_json(settings, SETTINGS)
    return {"GEMINI_API_KEY": "dummy"}  # so an untrusted folder fails on trust, not on the key


# ---- Reading a request ---------------------------------------------------------------------------


def latest_turn(contents: list[Json]) -> tuple[str, list[str]]:
    """Return the latest prompt and the tool results since."""
    prompt = ""
    results = []
    for content in contents:
        if content["role"] != "user":
            continue
        parts = content["parts"]
        results += tool_results(parts)
        texts = [part["text"] for part in parts if "text" in part]
        if texts:
            prompt = script_among(texts)
            results = []
    return prompt, results


def tool_results(parts: list[Json]) -> list[str]:
    """Return the output, or else the error, of each tool that answers in a message's parts."""
    results = []
    for part in parts:
        if "functionResponse" in part:
            response = part["functionResponse"]["response"]
            error = response.get("error", "")
            results.append(str(response.get("output", error)))
    return results


def script_among(texts: list[str]) -> str:
    """Return the last of a message's texts that holds steps, or "". Hooks and @files add parts."""
    for text in reversed(texts):
        if steps(text):
            return text
    return ""


def offered_tools(body: Json) -> list[str]:
    """Return the names of the functions that a request offers."""
    names = []
    for group in body.get("tools", []):
        for function in group.get("functionDeclarations", []):
            names.append(function["name"])
    return names


# ---- Taking a step -------------------------------------------------------------------------------


def decide(body: Json) -> Step:
    """Return what the model does next."""
    if not offered_tools(body):
        return Step("say", SUMMARY)
    prompt, results = latest_turn(body["contents"])
    return next_step(prompt, results)


def tool_call(step: Step, body: Json) -> tuple[str, Json]:
    """Return the name and the arguments of the tool that a step stands for."""
    if step.verb == "shell":
        return "run_shell_command", {"command": step.rest}
    if step.verb == "write":
        path, content = parse_write(step)
        return "write_file", {"file_path": path, "content": content}
    if step.verb == "plan":
        todos = [{"description": item.title, "status": item.status} for item in parse_plan(step)]
        return "write_todos", {"todos": todos}
    ending, arguments = parse_call(step)
    return full_tool_name(ending, offered_tools(body)), arguments


# ---- Replying ------------------------------------------------------------------------------------


def respond(path: str, body: Json) -> Reply:
    if ":countTokens" in path:
        return json_reply({"totalTokens": 100})
    step = decide(body)
    if step.verb == "limit":
        return json_reply({"error": LIMIT}, HTTPStatus.TOO_MANY_REQUESTS)
    if step.verb == "say":
        return message_reply(path, body, {"text": step.rest})
    name, arguments = tool_call(step, body)
    return message_reply(path, body, {"functionCall": {"name": name, "args": arguments}})


def message_reply(path: str, body: Json, part: Json) -> Reply:
    """Return the model's message of one part, whole or streamed as the path asks."""
    prompt_tokens = len(json.dumps(body)) // CHARACTERS_PER_TOKEN
    response = {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": prompt_tokens,
            "candidatesTokenCount": ANSWER_TOKENS,
            "totalTokenCount": prompt_tokens + ANSWER_TOKENS,
        },
    }
    if ":stream" in path:
        return event_stream(data_event(response))
    return json_reply(response)
