"""The agents' settings files: where they are, and what they hold, read without any of acm's code."""

import json
import re
from dataclasses import dataclass

from .cli import Cli
from .mcp import Client

try:
    import tomllib
except ImportError:
    import tomli as tomllib  # the same parser, which pytest brings before Python 3.11

AGENTS = ("codex", "claude", "opencode", "cursor", "gemini", "copilot", "vscode")
FOLDERS = {name: f".{name}" for name in AGENTS} | {
    "opencode": ".config/opencode",
    "vscode": ".config/Code/User",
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
}
HOOKS = {
    "codex": (".codex/hooks.json", ".codex/hooks.json"),
    "claude": (".claude/settings.json", ".claude/settings.json"),
    "cursor": (".cursor/hooks.json", ".cursor/hooks.json"),
    "gemini": (".gemini/settings.json", ".gemini/settings.json"),
    "copilot": (".copilot/hooks/acm.json", ".github/hooks/acm.json"),
}
STRING = r'("(?:[^"\\]|\\.)*")'


def parse(name, content):
    """What the bytes of a TOML or JSONC file mean. Raises ValueError when they are malformed."""
    text = content.decode("utf-8-sig")
    if str(name).endswith(".toml"):
        return tomllib.loads(text)
    text = re.sub(
        rf"{STRING}|//[^\n]*|/\*.*?\*/", lambda found: found[1] or " ", text, flags=re.DOTALL
    )
    text = re.sub(
        rf"{STRING}|([\[{{]\s*,)|,(?=\s*[\]}}])", lambda found: found[1] or found[2] or "", text
    )
    return json.loads(text) if text.strip() else {}


def parsed(path):
    return parse(path, path.read_bytes())


def pretend_installed(home, *agents):
    for agent in agents or AGENTS:
        (home / FOLDERS[agent]).mkdir(parents=True, exist_ok=True)
        if agent == "copilot":  # VS Code uses this folder too
            (home / ".copilot/config.json").write_text("{}")


def entry(folder, agent, in_project=False):
    """acm's server entry in a home or a project."""
    return parsed(folder / SERVERS[agent][in_project])[SERVERS[agent][2]]["acm"]


def command_of(server):
    return (
        server["command"]
        if isinstance(server["command"], list)
        else [server["command"], *server["args"]]
    )


def hooks(folder, agent, in_project=False):
    """{event: [(matcher, shell line), ...]} of all the hooks in a home or a project."""
    path = folder / HOOKS[agent][in_project]
    return {
        event: [
            (group.get("matcher"), hook.get("command") or hook["bash"])
            for group in groups
            for hook in group.get("hooks", [group])
        ]
        for event, groups in (parsed(path).get("hooks", {}) if path.exists() else {}).items()
    }


def traces(folder):
    """{relative path: bytes, or None for a folder} of all but acm's state and the cache."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
        if path.relative_to(folder).parts[0] not in (".agent-cowork-memory", ".cache", ".git")
    }


@dataclass(frozen=True)
class Registered(Cli):
    command: tuple = ()

    def argv(self, *_):
        return list(self.command)


def start(server, cwd, agent=None, env=None):
    """A Client of the very command in a server entry."""
    return Client(
        Registered(cwd, command=command_of(server), env={**(env or {}), **server.get("env", {})}),
        agent,
    )
