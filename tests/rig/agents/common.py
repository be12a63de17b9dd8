"""What the agents share: the parts of a step, the forms of a reply, and settings in JSON."""

import json
import uuid
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from ..script import Step

Json = dict[str, Any]

# The answers to requests that are no turn of a chat.
TITLE = "Scripted chat"
SUMMARY = "Summary of the chat so far."

DONE_MARK = "x "  # before an item of a @plan
WEEK_RESETS_LATER_BY = 300_000  # seconds after the five-hour window does


# ---- Steps ---------------------------------------------------------------------------------------


class PlanItem(NamedTuple):
    """One entry of a to-do list."""

    title: str
    is_done: bool

    @property
    def status(self) -> str:
        """Return the word that most agents have for its state."""
        return "completed" if self.is_done else "pending"


def parse_plan(step: Step) -> list[PlanItem]:
    """Return the items of `@plan ONE | TWO`."""
    items = []
    for piece in step.rest.split("|"):
        text = piece.strip()
        items.append(PlanItem(text.removeprefix(DONE_MARK), is_done=text.startswith(DONE_MARK)))
    return items


def parse_write(step: Step) -> tuple[str, str]:
    """Return the path in `@write PATH TEXT`, and the file's content, which ends in a newline."""
    path, _, text = step.rest.partition(" ")
    return path, text + "\n"


def parse_call(step: Step) -> tuple[str, Json]:
    """Return the name and the arguments in `@call NAME {json}`."""
    name, _, arguments = step.rest.partition(" ")
    return name, json.loads(arguments or "{}")


def full_tool_name(ending: str, names: list[str]) -> str:
    """Return the first of some tools' names that has an ending; failing that, the ending itself."""
    for name in names:
        if name.endswith(ending):
            return name
    return ending


# ---- Replies -------------------------------------------------------------------------------------


class Reply(NamedTuple):
    """What the model's server answers to one request."""

    status: HTTPStatus
    content_type: str
    payload: bytes


def json_reply(value: Json, status: HTTPStatus = HTTPStatus.OK) -> Reply:
    return Reply(status, "application/json", json.dumps(value).encode())


def event_stream(*events: str) -> Reply:
    """Return a reply of server-sent events, each given as its lines."""
    text = "".join(f"{event}\n\n" for event in events)
    return Reply(HTTPStatus.OK, "text/event-stream", text.encode())


def data_event(value: Json) -> str:
    """Return a server-sent event that has no name."""
    return f"data: {json.dumps(value)}"


def named_event(value: Json) -> str:
    """Return a server-sent event that is named after the value's type."""
    return f"event: {value['type']}\n{data_event(value)}"


def random_id(prefix: str, digits: int) -> str:
    """Return the prefix with that many random hexadecimal digits after it."""
    return prefix + uuid.uuid4().hex[:digits]


# ---- OpenAI's chat completions -------------------------------------------------------------------


def chat_text(message: Json) -> str:
    """Return the text of a message, whose content is a string, a list of parts, or missing."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", "") for part in content)


def chat_tool_call(call_id: str, name: str, arguments: Json) -> Json:
    """Return the only entry of a message's `tool_calls`."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"index": 0, "id": call_id, "type": "function", "function": function}


def chat_stream(chunk: Json) -> Reply:
    """Return a streamed reply that is all in one chunk."""
    return event_stream(data_event(chunk), "data: [DONE]")


# ---- Settings ------------------------------------------------------------------------------------


def write_json(path: Path, value: Json) -> None:
    """Write a file of JSON, and make its folder if that is missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))


def merge(path: Path, **values: Any) -> None:
    """Set keys in a file of JSON, which need not be there. A dict adds to what its key holds."""
    config = json.loads(path.read_text()) if path.exists() else {}
    for key, value in values.items():
        if isinstance(value, dict):
            config[key] = config.get(key, {}) | value
        else:
            config[key] = value
    write_json(path, config)
