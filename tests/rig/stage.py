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


class Unavailable(Exception):
    """This machine lacks something that the rig needs."""


def missing_packages():
    def installed(package):
        name, _, version = package.rpartition("@")
        manifest = MODULES / name / "package.json"
        return manifest.exists() and json.loads(manifest.read_bytes())["version"] == version

    return [package for package in PACKAGES if not installed(package)]


def new_root():
    """An empty folder for a Sandbox."""
    (PREFIX / "runs").mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="t", dir=PREFIX / "runs"))


@contextlib.contextmanager
def loopback_only():
    """Move this thread to a new network namespace, and so every thread and process it starts."""
    if sys.platform != "linux":
        raise Unavailable("network namespaces need Linux")
    if not (ip := shutil.which("ip", path=SYSTEM_PATH)):
        raise Unavailable("`ip` is missing: install iproute2")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            raise Unavailable(
                f"unshare needs root, with CAP_SYS_ADMIN ({os.strerror(ctypes.get_errno())})"
            )
        try:
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            if libc.setns(outside.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot leave the network namespace")


@contextlib.contextmanager
def model(name, requests):
    """Serve one agent's model, adding what it is sent to `requests`; gives its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.loads(raw) if raw else {}
            requests.append({"agent": name, "path": self.path, "body": body})
            script.asking.agent = name
            status, kind, payload = AGENTS[name].respond(self.path, body)
            with contextlib.suppress(ConnectionError):  # the agent may have been stopped meanwhile
                self.send_response(status)
                if script.QUOTA and hasattr(AGENTS[name], "quota_headers"):
                    for header in AGENTS[name].quota_headers(status).items():
                        self.send_header(*header)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(payload)))
                self.end_headers()
                self.wfile.write(payload)

        do_GET = do_POST

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def stage(sandbox):
    """Make the agents runnable in an entered Sandbox; give the growing list of model requests."""
    if missing := missing_packages() + ([] if NODE.exists() else ["Node"]):
        raise Unavailable(f"{', '.join(missing)} not in {PREFIX}: run `make live`")
    requests = []
    programs = {"node": NODE}
    for name, agent in AGENTS.items():
        programs[name] = MODULES / getattr(agent, "PROGRAM", f".bin/{name}")
    with loopback_only(), contextlib.ExitStack() as stack:
        stack.callback(script.QUOTA.clear)
        stack.callback(script.MEANWHILE.clear)
        for name, agent in AGENTS.items():
            os.environ.update(
                agent.configure(sandbox.home, stack.enter_context(model(name, requests)))
            )
        for name, program in programs.items():
            (sandbox.bin / name).symlink_to(program)
            stack.callback((sandbox.bin / name).unlink, missing_ok=True)
        os.environ["SHELL"] = str(sandbox.bin / "bash")
        # Agents run commands in login shells, and /etc/profile would bring the machine's PATH back.
        (sandbox.home / ".profile").write_text(f"export PATH='{sandbox.bin}'\n")
        yield requests


def upgrade_opencode(sandbox):
    """Make `opencode` 2.x, in a Sandbox that has been staged. It does not read config.json."""
    (sandbox.bin / "opencode").unlink()
    (sandbox.bin / "opencode").symlink_to(MODULES / opencode.PROGRAM_2)
    config = sandbox.home / ".config/opencode/config.json"
    config.rename(config.with_name("opencode.json"))
