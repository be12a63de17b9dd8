"""Write a chat as pi does: a tree of entries in one file."""

import time

from . import samples
from .chats import iso, new_id, random_hex
from .reading import jsonl
from .repos import write
from .sandbox import throwaway_home

AGE_SECONDS = 30  # of a new chat
TICK_SECONDS = 0.1  # from one entry to the next


class PiChat:
    """A chat in which the user has said "go". Each step is on disk when it returns its id."""

    def __init__(self, folder, **header):
        self.id = new_id()
        self.leaf = None  # set it to an earlier entry's id to branch from there
        self.clock = time.time() - AGE_SECONDS
        name = f"{samples.pi_slug(folder)}/2026-01-05T09-00-00-000Z_{self.id}.jsonl"
        first = {"type": "session", "version": 3, "id": self.id, "timestamp": iso(self.clock)}
        first |= {"cwd": str(folder), **header}
        self.path = write(throwaway_home() / ".pi/agent/sessions" / name, jsonl([first]))
        self.ask("go")

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)

    def add(self, kind, /, **fields):
        """Append an entry under the leaf, and return its id, which is now the leaf."""
        self.clock += TICK_SECONDS
        entry = {"type": kind, "id": random_hex(digits=8), "parentId": self.leaf}
        self.append(jsonl([entry | {"timestamp": iso(self.clock), **fields}]))
        self.leaf = entry["id"]
        return self.leaf

    def message(self, role, **fields):
        return self.add("message", message={"role": role, **fields})

    def ask(self, words):
        return self.message("user", content=[text(words)])

    def say(self, words):
        return self.message("assistant", content=[text(words)], stopReason="stop")

    def call(self, tool, arguments):
        """Record a tool's call, and return the keys by which its result names it."""
        call = {"type": "toolCall", "id": new_id(), "name": tool, "arguments": arguments}
        self.message("assistant", content=[call], stopReason="toolUse")
        return {"toolCallId": call["id"], "toolName": tool}

    def use(self, tool, arguments, *outputs, failed=False):
        """Record a tool's call and its result, and return the result's id."""
        content = list(map(text, outputs))
        call = self.call(tool, arguments)
        return self.message("toolResult", **call, content=content, isError=failed)


def text(words):
    return {"type": "text", "text": words}
