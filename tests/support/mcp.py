"""An MCP client over stdio, which can introduce itself as each real agent does."""

import contextlib
import itertools
import json
import tempfile
import threading
import uuid
from pathlib import Path
from typing import NamedTuple

from .chats import new_id, random_hex

STATELESS = "2026-07-28"
META = "io.modelcontextprotocol/"
ASKS = {"elicitation": {"form": {}, "url": {}}}
ROOTS = {"roots": {"listChanged": True}}


class Caller(NamedTuple):
    """How one agent introduces itself to a server."""

    harness: str
    name: str
    version: str
    capabilities: dict
    protocol: str = "2025-11-25"
    variable: str = ""  # names the chat in the server's environment


CALLERS = {
    None: Caller("", "test-client", "1.0", {}),
    "codex": Caller("codex", "codex-mcp-client", "0.177.3", ASKS, protocol="2025-06-18"),
    "claude": Caller(
        "claude", "claude-code", "2.1.358", ROOTS | ASKS, variable="CLAUDE_CODE_SESSION_ID"
    ),
    "copilot": Caller(
        "copilot", "copilot-cli", "1.0.102", ASKS, variable="COPILOT_AGENT_SESSION_ID"
    ),
    "opencode": Caller("opencode", "opencode", "1.19.5", {"roots": {}}),
    "opencode2": Caller("opencode", "opencode", "2.2.5", {"roots": {}} | ASKS),
    "gemini": Caller("gemini", "gemini-cli-mcp-client", "0.72.0", ROOTS),
    "cursor": Caller("cursor", "cursor-vscode", "1.0.0", ROOTS),
    "vscode": Caller("vscode", "Visual Studio Code", "1.0.0", ROOTS),
    "kilo": Caller("kilo", "kilo", "7.7.9", {"roots": {}}),
    "pi": Caller("pi", "pi", "1.10.0", {"roots": {}}),
}


def tool_object(result):
    """Return the object in a tool's result, which must be one text block of JSON and no more."""
    assert "structuredContent" not in result, result
    assert [block["type"] for block in result["content"]] == ["text"], result
    found = json.loads(result["content"][0]["text"])
    assert isinstance(found, dict), found
    return found


class Client:
    """Starts `acm mcp` through a Cli and, unless `opened` is false, opens the conversation."""

    def __init__(self, cli, agent=None, chat=None, *, protocol=None, roots=None, opened=True):
        self.agent = agent
        self.caller = CALLERS[agent]
        self.cwd = Path(cli.cwd)
        self.spelled = str  # how the server is told of a folder
        self.timeout = cli.timeout
        fresh = f"ses_{random_hex(digits=26)}" if agent == "opencode2" else new_id()
        self.chat = chat or fresh
        self.protocol = protocol or self.caller.protocol
        self.capabilities = self.caller.capabilities | ({} if roots is None else ROOTS)
        self.meta = {}  # added to every tool call's _meta
        if roots is None:
            roots = [] if agent == "codex" else [self.cwd]
        self.answers = {  # to the server's own requests; a method that is not here gets no answer
            "roots/list": {"roots": [{"uri": Path(folder).as_uri()} for folder in roots]},
            "elicitation/create": {"action": "cancel"},
        }
        self.lines = []  # all that the server has sent
        self.notifications = []
        self.requests = []
        self.text = ""  # of the latest tool result, for measuring
        self._replies = []  # not yet taken
        self._ended = False
        self._ids = itertools.count()
        self._news = threading.Condition()
        self._writing = threading.Lock()
        self._stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        harness = ["--harness", self.caller.harness] if agent else []
        env = {self.caller.variable: self.chat} if self.caller.variable else {}
        self.process = cli.using(env=env | cli.env).serve("mcp", *harness, stderr=self._stderr)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.opening = self.open() if opened else None

    # Lines

    def send(self, message):
        """Write one line: bytes or text as they are, anything else as JSON."""
        if not isinstance(message, (bytes, str)):
            message = json.dumps(message)
        if isinstance(message, str):
            message = message.encode()
        with self._writing:
            self.process.stdin.write(message + b"\n")
            self.process.stdin.flush()

    def reply(self, id=..., timeout=None):
        """Wait for the reply to `id`, take it and return it.

        With no id, take the oldest one not yet taken, be it a batch or a line that is not JSON.
        """

        def matches():
            if id is ...:
                return self._replies
            return [one for one in self._replies if isinstance(one, dict) and one.get("id") == id]

        with self._news:
            self._news.wait_for(lambda: matches() or self._ended, timeout or self.timeout)
            if not matches():
                kind = EOFError if self._ended else TimeoutError
                raise kind(f"no reply to {id}; untaken: {self._replies}; stderr: {self.stderr}")
            found = matches()[0]
            self._replies.remove(found)
            return found

    def _read(self):
        """File each line from the server, and answer its requests, until its output ends."""
        for line in self.process.stdout:
            try:
                message = json.loads(line)
            except ValueError:
                message = line
            has_method = isinstance(message, dict) and "method" in message
            is_request = has_method and "id" in message
            with self._news:
                self.lines.append(line)
                if is_request:
                    self.requests.append(message)
                elif has_method:
                    self.notifications.append(message)
                else:
                    self._replies.append(message)
                self._news.notify_all()
            if is_request:
                self._answer(message)
        with self._news:
            self._ended = True
            self._news.notify_all()

    def _answer(self, request):
        """Reply to one of the server's requests, if `answers` has its method."""
        if request["method"] not in self.answers or self.process.stdin.closed:
            return
        result = self.answers[request["method"]]
        with contextlib.suppress(BrokenPipeError):  # killed since it asked
            self.send({"jsonrpc": "2.0", "id": request["id"], "result": result})

    @property
    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read().decode(errors="replace")

    def close(self, timeout=10):
        """End the server's input and return its exit code."""
        self.process.stdin.close()
        code = self.process.wait(timeout)
        self._reader.join(timeout)
        return code

    def discard(self):
        """Kill the server, if it still runs, and return what it wrote to stderr."""
        self.process.kill()
        self.process.wait()
        self._reader.join(timeout=1)
        return self.stderr

    # Requests

    def ask(self, method, params=None):
        """Send a request in this client's protocol version, and return its id without waiting."""
        params = dict(params or {})
        id = next(self._ids)
        if self.protocol == STATELESS:
            ours = {
                "protocolVersion": STATELESS,
                "clientCapabilities": self.capabilities,
                "clientInfo": self._info(),
            }
            meta = {META + key: value for key, value in ours.items()}
            params["_meta"] = meta | params.get("_meta", {})
        self.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        return id

    def request(self, method, params=None):
        """Send a request and return the whole reply, be it a result or an error."""
        return self.reply(self.ask(method, params))

    def notify(self, method, params=None):
        self.send({"jsonrpc": "2.0", "method": method, "params": params or {}})

    def open(self):
        """Open the conversation, and return what the server says of itself."""
        if self.protocol == STATELESS:
            return self.request("server/discover")["result"]
        hello = {
            "protocolVersion": self.protocol,
            "capabilities": self.capabilities,
            "clientInfo": self._info(),
        }
        result = self.request("initialize", hello)["result"]
        self.notify("notifications/initialized")
        return result

    def _info(self):
        return {"name": self.caller.name, "version": self.caller.version}

    def tools(self):
        """Return the server's tools, by name."""
        return {tool["name"]: tool for tool in self.request("tools/list")["result"]["tools"]}

    # Tools. A trailing underscore is dropped from an argument's name, for `as_` and `in_`.

    def _params(self, tool, arguments):
        """Return the parameters of a tool call, with the _meta that this agent sends."""
        meta = {"progressToken": uuid.uuid4().hex}
        if self.agent == "codex":
            workspaces = self._workspaces()
            turn = {"session_id": self.chat, "thread_id": self.chat, "workspaces": workspaces}
            meta |= {"threadId": self.chat, "sessionId": self.chat, "x-codex-turn-metadata": turn}
        elif self.agent == "claude":
            meta["claudecode/toolUseId"] = f"toolu_{random_hex(digits=20)}"
        elif self.agent == "opencode2":
            meta["ai.opencode/sessionID"] = self.chat
        elif self.agent == "vscode":
            meta["vscode.conversationId"] = self.chat
        named = {name.removesuffix("_"): value for name, value in arguments.items()}
        return {
            "name": tool,
            "arguments": json.loads(json.dumps(named, default=str)),
            "_meta": meta | self.meta,
        }

    def _workspaces(self):
        """Return the workspaces that Codex names: the nearest repository, if there is one."""
        for folder in (self.cwd, *self.cwd.parents):
            if (folder / ".git").exists():
                return {self.spelled(folder): {}}
        return {}

    def begin(self, tool, /, **arguments):
        """Start a call and return its id, for `finish` or `cancel`."""
        return self.ask("tools/call", self._params(tool, arguments))

    def cancel(self, id):
        self.notify("notifications/cancelled", {"requestId": id})

    def finish(self, id, failed=False):
        """Wait for a call and return its object.

        It must have failed, or not, as `failed` says (None: either).
        """
        return self._object(self.reply(id), failed)

    def _object(self, reply, failed):
        """Check the reply to a call, and return the object in it."""
        assert "result" in reply, f"{reply}\n{self.stderr}"
        found = tool_object(reply["result"])
        self.text = reply["result"]["content"][0]["text"]
        is_error = bool(reply["result"].get("isError"))
        outcome = "failed" if is_error else "succeeded"
        assert failed in (None, is_error), f"the call {outcome}: {self.text}"
        assert not is_error or (found["error"] and found["message"]), found
        return found

    def _call(self, tool, arguments, failed):
        """Call a tool, again with answers if the server has questions, and return its object."""
        params = self._params(tool, arguments)
        reply = self.request("tools/call", params)
        if questions := reply.get("result", {}).get("inputRequests"):  # how a stateless server asks
            self.requests += questions.values()
            answers = {key: self.answers[question["method"]] for key, question in questions.items()}
            state = {key: value for key, value in reply["result"].items() if key == "requestState"}
            reply = self.request("tools/call", {**params, **state, "inputResponses": answers})
        return self._object(reply, failed)

    def call(self, tool, /, **arguments):
        """Return the object from a call that must succeed."""
        return self._call(tool, arguments, failed=False)

    def error(self, tool, /, **arguments):
        """Return the {error, message} from a call that must fail."""
        return self._call(tool, arguments, failed=True)

    def attempt(self, tool, /, **arguments):
        """Return the object from a call that may succeed or fail."""
        return self._call(tool, arguments, failed=None)
