"""The agents' settings files: where they are and what they hold, read without acm's code."""

import ast
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .cli import Cli
from .mcp import Client

try:
    import tomllib
except ImportError:
    import tomli as tomllib  # the same parser, which pytest brings before Python 3.11

AGENTS = ("codex", "claude", "opencode", "cursor", "gemini", "copilot", "vscode", "kilo", "pi")
FOLDERS = {name: f".{name}" for name in AGENTS} | {
    "opencode": ".config/opencode",
    "vscode": ".config/Code/User",
    "kilo": ".config/kilo",
    "pi": ".pi/agent",
}
# The file in the home, the file in a project, and the key that holds the servers.
SERVERS = {
    "codex": (".codex/config.toml", ".codex/config.toml", "mcp_servers"),
    "claude": (".claude.json", ".mcp.json", "mcpServers"),
    "opencode": (".config/opencode/opencode.json", "opencode.json", "mcp"),
    "cursor": (".cursor/mcp.json", ".cursor/mcp.json", "mcpServers"),
    "gemini": (".gemini/settings.json", ".gemini/settings.json", "mcpServers"),
    "copilot": (".copilot/mcp-config.json", ".mcp.json", "mcpServers"),
    "vscode": (".config/Code/User/mcp.json", ".vscode/mcp.json", "servers"),
    "kilo": (".config/kilo/kilo.json", "kilo.json", "mcp"),
    "pi": (".pi/agent/mcp.json", ".pi/mcp.json", "mcpServers"),
}
# The file in the home, and the file in a project.
HOOKS = {
    "codex": (".codex/hooks.json", ".codex/hooks.json"),
    "claude": (".claude/settings.json", ".claude/settings.json"),
    "cursor": (".cursor/hooks.json", ".cursor/hooks.json"),
    "gemini": (".gemini/settings.json", ".gemini/settings.json"),
    "copilot": (".copilot/hooks/acm.json", ".github/hooks/acm.json"),
}
STRING = r'("(?:[^"\\]|\\.)*")'  # such as "a \"quoted\" word"
LAUNCHER = ".config/acm/launcher.py"


def parse(name, content):
    """Return what the bytes of a TOML or JSONC file mean. Raises ValueError if malformed."""
    text = content.decode("utf-8-sig")
    if str(name).endswith(".toml"):
        return tomllib.loads(text)
    # Each pattern matches strings first, to keep them. A comma straight after an opening bracket
    # is kept too, so that it stays an error.
    comments = rf"{STRING}|//[^\n]*|/\*.*?\*/"  # // this, or /* this */
    trailing_commas = rf"{STRING}|([\[{{]\s*,)|,(?=\s*[\]}}])"  # as in [1, 2,]
    text = re.sub(comments, lambda found: found[1] or " ", text, flags=re.DOTALL)
    text = re.sub(trailing_commas, lambda found: found[1] or found[2] or "", text)
    return json.loads(text) if text.strip() else {}


def parsed(path):
    """Return what a TOML or JSONC file holds."""
    return parse(path, path.read_bytes())


def pretend_installed(home, *agents):
    """Make the folders by which acm knows that these agents (by default all) are installed."""
    for agent in agents or AGENTS:
        (home / FOLDERS[agent]).mkdir(parents=True, exist_ok=True)
        if agent == "copilot":  # VS Code uses this folder too
            (home / ".copilot/config.json").write_text("{}")


def entry(folder, agent, in_project=False):
    """Return acm's server entry in a home or a project."""
    home_file, project_file, key = SERVERS[agent]
    path = folder / (project_file if in_project else home_file)
    return parsed(path)[key]["acm"]


def command_of(server):
    """Return the command line of a server entry, as a list."""
    if isinstance(server["command"], list):
        return server["command"]
    return [server["command"], *server["args"]]


def script_of(command):
    """Return the acm.py that a command starts through a launcher, or None if it does not."""
    python, _, _, launcher, *_ = command
    if not (launcher.endswith(LAUNCHER) and os.path.exists(launcher) and os.path.exists(python)):
        return None
    # ACM = os.path.expanduser(os.fsdecode(b'/opt/acm.py'))
    named = re.search(r"(?m)^ACM = .*?fsdecode\((.*)\)\)$", Path(launcher).read_text())
    return Path(os.fsdecode(ast.literal_eval(named[1])))


def hooks(folder, agent, in_project=False):
    """Return {event: [(matcher, shell line), ...]} of all the hooks in a home or a project."""
    home_file, project_file = HOOKS[agent]
    path = folder / (project_file if in_project else home_file)
    if not path.exists():
        return {}
    found = {}
    for event, groups in parsed(path).get("hooks", {}).items():
        found[event] = []
        for group in groups:
            for hook in group.get("hooks", [group]):
                found[event].append((group.get("matcher"), hook.get("command") or hook["bash"]))
    return found


def traces(folder):
    """Return {relative path: bytes, or None for a folder}, less acm's state, .cache and .git."""
    found = {}
    for path in folder.rglob("*"):
        relative = path.relative_to(folder)
        if relative.parts[0] not in (".agent-cowork-memory", ".cache", ".git"):
            found[str(relative)] = path.read_bytes() if path.is_file() else None
    return found


@dataclass(frozen=True)
class Registered(Cli):
    """A Cli that runs one fixed command, whatever arguments it is given."""

    command: tuple = ()

    def argv(self, *_):
        return list(self.command)


def start(server, cwd, agent=None, env=None):
    """Start the very command in a server entry, and return its Client."""
    env = {**(env or {}), **server.get("env", {})}
    return Client(Registered(cwd, command=command_of(server), env=env), agent)
