"""A fake herdr 0.8.2, built from its documentation. Its panes are real shells on real terminals.

It has `server`, `workspace`, `tab`, `pane` and `session stop`. Anything else, `agent` included, is
bad usage.
"""

import argparse
import contextlib
import fcntl
import json
import os
import pty
import re
import select
import socket
import struct
import sys
import termios
import time
from pathlib import Path

# Such as ESC[1;32m for a colour, ESC]0;title BEL for a title, or a carriage return
ESCAPES = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\][^\x07]*\x07)|\r")
HANG_SECONDS = 600
PANE_ROWS = 40
PANE_COLUMNS = 120
MAX_LINES_READ = 1000
WAITING_CONNECTIONS = 64
READ_BYTES = 65536


class Herdr:
    """The test's side of the fake: it installs the program, breaks it and looks at its panes."""

    def __init__(self, sandbox):
        self.folder = sandbox.root / "herdr"
        self.faults = {}
        self.folder.mkdir()
        (self.folder / "calls").touch()
        (self.folder / "faults").write_text("{}")
        self.claim_version("0.8.2")
        sandbox.install("herdr", "herdr", self.folder)

    def claim_version(self, version):
        (self.folder / "version").write_text(f"herdr {version}")

    def fail(self, command, how="protocol_mismatch"):
        """Make the commands that start with `command` fail; "" is all of them.

        `how` is an error code, "garbage" or "hang". None mends them.
        """
        if how:
            self.faults[command] = how
        else:
            self.faults.pop(command, None)
        (self.folder / "faults.new").write_text(json.dumps(self.faults))
        (self.folder / "faults.new").replace(self.folder / "faults")

    def calls(self, command=""):
        """Return the arguments, less `--session NAME`, of each call that starts with `command`."""
        logged = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [args for args in logged if " ".join(args).startswith(command)]

    def panes(self, session="acm"):
        """Return the open panes, each with pane_id, cwd, label, agent_status and so on."""
        return ask(self.folder, session, ["pane", "list"]).get("result", {}).get("panes", [])

    def states(self, pane):
        """Return the states that have been reported for a pane, in order."""
        reports = self.calls("pane report-agent")
        return [args[args.index("--state") + 1] for args in reports if pane in args]

    def screen(self, pane):
        """Return all that a pane has shown, less escape sequences, even after it has closed."""
        return screen(self.folder, pane)

    def shows(self, pane, text):
        """Wait until a pane has shown a text."""
        from .sandbox import until  # here, as the program starts often and does not need it

        until(lambda: text in self.screen(pane))

    def type(self, pane, line, session="acm"):
        """Type a line and Enter, as the user would."""
        assert "error" not in ask(self.folder, session, ["pane", "run", pane, line])


def screen(folder, pane):
    """Return all that a pane has shown, less escape sequences."""
    return ESCAPES.sub("", (folder / f"{pane}.screen").read_bytes().decode(errors="replace"))


def error(code):
    return {"error": {"code": code, "message": code.replace("_", " ")}}


def ask(folder, session, args):
    """Send a command to a session's server, and return its reply."""
    with socket.socket(socket.AF_UNIX) as line:
        try:
            line.connect(str(folder / f"{session}.sock"))
            line.sendall(json.dumps(args).encode() + b"\n")
            return json.loads(line.makefile().readline())
        except (OSError, ValueError):
            return error("server_not_running")


def fault_for(folder, args):
    """Return how the test has told a command to fail, or None."""
    faults = json.loads((folder / "faults").read_text())
    line = " ".join(args)
    for command, how in faults.items():
        if line.startswith(command):
            return how
    return None


def main(folder):
    """Act as the `herdr` program: log the call, then fail as told, serve, or ask the server."""
    folder = Path(folder)
    args = sys.argv[1:]
    session = "default"
    if args[:1] == ["--session"]:
        _, session, *args = args
    with (folder / "calls").open("a") as log:
        log.write(json.dumps(args) + "\n")
    fault = fault_for(folder, args)
    if fault == "hang":
        time.sleep(HANG_SECONDS)
    if fault:
        reply = {"text": "<not json>"} if fault == "garbage" else error(fault)
    elif args == ["--version"]:
        reply = {"text": (folder / "version").read_text()}
    elif args == ["server"]:
        if "result" in ask(folder, session, ["workspace", "list"]):
            sys.exit("the server is already running")
        Server(folder, session).serve()
    else:
        parse(args)
        if args[0] == "session":  # session stop NAME
            session = args[2]
        reply = ask(folder, session, args)
    if "error" in reply:
        sys.exit(json.dumps({"id": "cli", **reply}))
    if "text" in reply:
        print(reply["text"])
    elif reply:
        print(json.dumps({"id": "cli", **reply}))


def parse(args):
    """Return a command's arguments, with the name of Server's `method` for it, or exit 2."""
    place = ["--cwd", "--label", "--env", "--no-focus"]
    usage = {
        "workspace list": [],
        "workspace create": place,
        "tab create": ["--workspace", *place],
        "pane split": ["pane", "--direction", *place],
        "pane list": ["--workspace"],
        "pane get": ["pane"],
        "pane run": ["pane", "line"],
        "pane report-agent": ["pane", "--source", "--agent", "--state", "--message", "--seq"],
        "pane release-agent": ["pane", "--source", "--agent"],
        "pane read": ["pane", "--source", "--lines"],
        "pane close": ["pane"],
        "session stop": ["name"],
    }
    special = {
        "--env": {"action": "append", "default": []},
        "--no-focus": {"action": "store_true"},
        "--state": {"choices": ["idle", "working", "blocked", "unknown"], "required": True},
        "--agent": {"required": True},
        "--lines": {"type": int, "default": 80},
    }
    parser = argparse.ArgumentParser("herdr", allow_abbrev=False)
    command = " ".join(args[:2])
    if command not in usage:
        parser.error(f"unknown command: {command}")
    for name in usage[command]:
        parser.add_argument(name, **special.get(name, {}))
    method = re.sub("[ -]", "_", command)
    return parser.parse_args(args[2:], argparse.Namespace(method=method))


class Server:
    """One session's server. The command `pane read` is the method `pane_read`, and so on."""

    def __init__(self, folder, session):
        self.folder = folder
        self.address = folder / f"{session}.sock"
        self.panes = {}  # pane id: what herdr says of it
        self.terminals = {}  # pane id: file descriptor
        self.labels = {}  # workspace id: label
        self.made = 0  # panes so far

    def serve(self):
        """Answer commands and record what the panes show, until the socket is removed."""
        self.address.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self.address))
        listener.listen(WAITING_CONNECTIONS)
        while self.address.exists():
            ready, _, _ = select.select([listener, *self.terminals.values()], [], [])
            for pane, terminal in list(self.terminals.items()):
                if terminal in ready:
                    self.drain(pane)
            if listener in ready:
                line, _ = listener.accept()
                with line, contextlib.suppress(OSError, ValueError):
                    args = json.loads(line.makefile().readline())
                    reply = self.answer(parse(args))
                    line.sendall(json.dumps(reply).encode() + b"\n")
        sys.exit()

    def answer(self, args):
        """Carry out a parsed command, and return the reply."""
        if "pane" in args and args.pane not in self.panes:
            return error("pane_not_found")
        if getattr(args, "workspace", None) not in (None, *self.workspaces()):
            return error("workspace_not_found")
        return getattr(self, args.method)(args) or {}

    def drain(self, pane):
        """Add a pane's new output to its screen file, and close the pane if its shell has ended."""
        try:
            shown = os.read(self.terminals[pane], READ_BYTES)
        except OSError:
            shown = b""
        with (self.folder / f"{pane}.screen").open("ab") as file:
            file.write(shown)
        if not shown:
            self.close(pane)

    def open(self, workspace, args, tab=None):
        """Start a shell in a new pane, and return the pane and its tab as herdr reports them."""
        self.made += 1
        pane = f"{workspace}:p{self.made}"
        cwd = args.cwd if os.path.isdir(args.cwd or "") else os.environ["HOME"]
        env = {name: value for name, value in os.environ.items() if name != "CODEX_THREAD_ID"}
        env |= dict(pair.split("=", 1) for pair in args.env)
        env |= {"HERDR_ENV": "1", "HERDR_PANE_ID": pane, "HERDR_SOCKET_PATH": str(self.address)}
        env |= {"HERDR_BIN_PATH": sys.argv[0], "PS1": "$ "}
        (self.folder / f"{pane}.screen").write_bytes(b"")
        pid, terminal = pty.fork()
        if not pid:
            fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", PANE_ROWS, PANE_COLUMNS, 0, 0))
            os.chdir(cwd)
            os.execve("/bin/sh", ["sh", "-i"], env)
        os.set_inheritable(terminal, False)
        self.terminals[pane] = terminal
        tab = tab or f"{workspace}:t{self.made}"
        self.panes[pane] = {
            "pane_id": pane,
            "workspace_id": workspace,
            "tab_id": tab,
            "cwd": cwd,
            "label": args.label,
            "agent_status": "unknown",
        }
        return {"tab": {"tab_id": tab}, "root_pane": self.panes[pane]}

    def close(self, pane):
        os.close(self.terminals.pop(pane))  # hangs up on whatever runs there
        del self.panes[pane]

    def workspaces(self):
        """Return {id: workspace} for the workspaces that still have a pane."""
        names = [pane["workspace_id"] for pane in self.panes.values()]
        return {name: {"workspace_id": name, "label": self.labels[name]} for name in names}

    def workspace_list(self, args):
        return result("workspace_list", workspaces=list(self.workspaces().values()))

    def workspace_create(self, args):
        name = f"w{len(self.labels) + 1}"
        self.labels[name] = args.label
        opened = self.open(name, args)
        return result("workspace_created", **opened, workspace=self.workspaces()[name])

    def tab_create(self, args):
        workspace = args.workspace or next(iter(self.workspaces()), None)
        if not workspace:
            return error("workspace_not_found")
        return result("tab_created", **self.open(workspace, args))

    def pane_split(self, args):
        beside = self.panes[args.pane]
        opened = self.open(beside["workspace_id"], args, beside["tab_id"])
        return result("pane_info", pane=opened["root_pane"])

    def pane_list(self, args):
        panes = list(self.panes.values())
        if args.workspace is not None:
            panes = [pane for pane in panes if pane["workspace_id"] == args.workspace]
        return result("pane_list", panes=panes)

    def pane_get(self, args):
        return result("pane_info", pane=self.panes[args.pane])

    def pane_run(self, args):
        os.write(self.terminals[args.pane], args.line.encode() + b"\r")

    def pane_report_agent(self, args):
        self.panes[args.pane] |= {"agent": args.agent, "agent_status": args.state}

    def pane_release_agent(self, args):
        self.panes[args.pane] |= {"agent": None, "agent_status": "unknown"}

    def pane_read(self, args):
        lines = screen(self.folder, args.pane).split("\n")
        count = min(args.lines, MAX_LINES_READ)
        return {"text": "\n".join(lines[-count:])}

    def pane_close(self, args):
        self.close(args.pane)
        return result("ok")

    def session_stop(self, args):
        self.address.unlink()
        return result("ok")


def result(kind, **fields):
    return {"result": {"type": kind, **fields}}
