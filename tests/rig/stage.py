"""Set the stage: a loopback-only network, the scripted model on it, and agents pointed at that."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.sandbox import SYSTEM_PATH

from . import PREFIX, script
from .agents import AGENTS, PACKAGES, opencode

CLONE_NEWNET = 0x40000000
NODE = PREFIX / "node/bin/node"
MODULES = PREFIX / "agents/node_modules"
SHUTDOWN_POLL_SECONDS = 0.05


class Unavailable(Exception):
    """This machine lacks something that the rig needs."""


def is_installed(package):
    """Return whether a package, given as NAME@VERSION, is there in that very version."""
    name, _, version = package.rpartition("@")
    manifest = MODULES / name / "package.json"
    if not manifest.exists():
        return False
    return json.loads(manifest.read_bytes())["version"] == version


def missing_packages():
    return [package for package in PACKAGES if not is_installed(package)]


def require_installed():
    """Raise Unavailable if an agent or Node is missing."""
    missing = missing_packages()
    if not NODE.exists():
        missing.append("Node")
    if missing:
        raise Unavailable(f"{', '.join(missing)} not in {PREFIX}: run `make live`")


def new_root():
    """Make an empty folder for a Sandbox, and return its path."""
    (PREFIX / "runs").mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="t", dir=PREFIX / "runs"))


@contextlib.contextmanager
def loopback_only():
    """Move this thread to a new network namespace, and so every thread and process it starts."""
    if sys.platform != "linux":
        raise Unavailable("network namespaces need Linux")
    ip = shutil.which("ip", path=SYSTEM_PATH)
    if not ip:
        raise Unavailable("`ip` is missing: install iproute2")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            reason = os.strerror(ctypes.get_errno())
            raise Unavailable(f"unshare needs root, with CAP_SYS_ADMIN ({reason})")
        try:
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            if libc.setns(outside.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot leave the network namespace")


class ModelHandler(BaseHTTPRequestHandler):
    """Answers one request to a ModelServer."""

    def do_POST(self):
        """Record the request, and answer it as the agent's vendor would."""
        name = self.server.agent_name
        body = self.read_body()
        self.server.requests.append({"agent": name, "path": self.path, "body": body})
        script.asking.agent = name
        agent = AGENTS[name]
        reply = agent.respond(self.path, body)
        with contextlib.suppress(ConnectionError):  # the agent may have been stopped meanwhile
            self.send_reply(agent, reply)

    do_GET = do_POST

    def read_body(self):
        """Return the request's JSON, or an empty object if it has no body."""
        length = int(self.headers.get("Content-Length", 0))
        raw = self.rfile.read(length)
        return json.loads(raw) if raw else {}

    def send_reply(self, agent, reply):
        """Send a reply, with the quota if a test has set one and the agent's vendor reports it."""
        self.send_response(reply.status)
        if script.QUOTA and hasattr(agent, "quota_headers"):
            for header, value in agent.quota_headers(reply.status).items():
                self.send_header(header, value)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.payload)))
        self.end_headers()
        self.wfile.write(reply.payload)

    def log_message(self, *args):
        """Keep the server's log out of a test's output."""


class ModelServer(ThreadingHTTPServer):
    """Serves one agent's model on a free port, and adds what it is sent to a list."""

    def __init__(self, agent_name, requests):
        super().__init__(("127.0.0.1", 0), ModelHandler)
        self.agent_name = agent_name
        self.requests = requests


@contextlib.contextmanager
def serve_model(name, requests):
    """Serve one agent's model, adding what it is sent to `requests`. Yield its URL."""
    with ModelServer(name, requests) as server:
        thread = threading.Thread(
            target=server.serve_forever, args=[SHUTDOWN_POLL_SECONDS], daemon=True
        )
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def programs():
    """Return the paths of Node and of each agent, by the names of their commands."""
    paths = {"node": NODE}
    for name, agent in AGENTS.items():
        paths[name] = MODULES / getattr(agent, "PROGRAM", f".bin/{name}")
    return paths


@contextlib.contextmanager
def stage(sandbox):
    """Make the agents runnable in an entered Sandbox. Yield the growing list of model requests."""
    require_installed()
    requests = []
    with loopback_only(), contextlib.ExitStack() as stack:
        stack.callback(script.QUOTA.clear)
        stack.callback(script.MEANWHILE.clear)
        for name, agent in AGENTS.items():
            url = stack.enter_context(serve_model(name, requests))
            variables = agent.configure(sandbox.home, url)
            os.environ.update(variables)
        for name, program in programs().items():
            link = sandbox.bin / name
            link.symlink_to(program)
            stack.callback(link.unlink, missing_ok=True)
        os.environ["SHELL"] = str(sandbox.bin / "bash")
        # Agents run commands in login shells, and /etc/profile would bring the machine's PATH back.
        (sandbox.home / ".profile").write_text(f"export PATH='{sandbox.bin}'\n")
        yield requests


def upgrade_opencode(sandbox):
    """Make `opencode` 2.x, in a Sandbox that has been staged. It does not read config.json."""
    link = sandbox.bin / "opencode"
    link.unlink()
    link.symlink_to(MODULES / opencode.PROGRAM_2)
    config = sandbox.home / ".config/opencode/config.json"
    config.rename(config.with_name("opencode.json"))
