"""The speed benchmark's rows in which acm starts anew for each try: as a server, or as a hook."""

import json
import os
import shlex
import subprocess
import time
from functools import partial
from statistics import median

from support.repos import write
from support.sandbox import throwaway_home

from .meters import peak_megabytes, timed
from .place import read_json, server

# Targets, in F
SERVER_TARGET = 1.7
HOOK_TARGET = 1.7

TRIES = 61
COMPILING_TRIES = 5  # where Python compiles the whole script at each try

OPENING_REQUESTS = (
    b'{"jsonrpc":"2.0","id":0,"method":"initialize",'
    b'"params":{"protocolVersion":"2025-11-25","capabilities":{}}}\n'
    b'{"jsonrpc":"2.0","id":1,"method":"tools/list"}\n'
)
# Prints a line when it has compiled a file, and then waits for one so that its memory can be read.
ONLY_COMPILE = "import sys; compile(open(sys.argv[1], 'rb').read(), '', 'exec'); print(); input()"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


# The server


def time_to_tools(command, project):
    """Start a server, and return the seconds until it has listed its tools."""
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=project, **PIPES) as process:
        process.stdin.write(OPENING_REQUESTS)
        process.stdin.flush()
        process.stdout.readline()  # the reply to `initialize`
        assert b'"tools"' in process.stdout.readline()
        return time.perf_counter() - start


def report_registered_server(table, acm):
    """Set acm up for Claude Code, and print the time to start the server that this registers."""
    acm("setup", "claude")
    entry = read_json(throwaway_home() / ".claude.json")["mcpServers"]["acm"]
    command = [entry["command"], *entry["args"]]
    seconds = table.paired(partial(time_to_tools, command, acm.cwd), TRIES)
    table.row("spawn to tools/list, as registered", seconds, target=SERVER_TARGET)


def report_plain_server(table, acm):
    """Print the time to start the server as a plain script, and the memory that it then holds."""
    command = [table.python, acm.script, "mcp"]
    seconds = table.paired(partial(time_to_tools, command, acm.cwd), COMPILING_TRIES)
    with server(acm.using(cache=None)) as client:
        megabytes = peak_megabytes(client.process)
        table.row("spawn to tools/list, as a plain script", seconds, megabytes=megabytes)


def report_compiling(table, acm):
    """Print the floor of a plain script's time and memory: Python compiles it before it runs."""
    command = [table.python, "-u", "-c", ONLY_COMPILE, acm.script]
    peaks = []

    def time_to_compile():
        start = time.perf_counter()
        with subprocess.Popen(command, **PIPES) as process:
            assert process.stdout.readline()
            seconds = time.perf_counter() - start
            peaks.append(peak_megabytes(process))
            process.stdin.write(b"\n")
        return seconds

    seconds = table.paired(time_to_compile, COMPILING_TRIES)
    table.row("compiling that script, and nothing else", seconds, megabytes=median(peaks))


# Hooks


def hook_line(settings_file, event):
    """Return the shell line that an agent's settings give for an event."""
    hooks = read_json(settings_file)["hooks"]
    return hooks[event][0]["hooks"][0]["command"]


def time_claude_hook(table, project, event, file_name="", in_shell=False):
    """Return the typical seconds of the hook that Claude Code runs at an event."""
    line = hook_line(throwaway_home() / ".claude/settings.json", event)
    if in_shell:
        command = ["sh", "-c", line]
    else:
        command = shlex.split(line.removesuffix("; exit 0"))
    payload = {
        "session_id": "editor",
        "cwd": str(project),
        "tool_name": "Edit",
        "tool_input": {"file_path": str(project / file_name)},
    }
    data = json.dumps(payload).encode()
    measure = partial(timed, subprocess.run, command, input=data, stdout=subprocess.DEVNULL)
    return table.paired(measure, TRIES)


def report_user_hooks(table, acm):
    """Print the time of each of Claude Code's hooks, while another chat holds a file."""
    time_hook = partial(time_claude_hook, table, acm.cwd)
    with server(acm) as holder:
        holder.call("context", hold=["held.py"])

        seconds = time_hook("PreToolUse", "free.py")
        table.row("edit hook, a free file", seconds, target=HOOK_TARGET)

        seconds = time_hook("PreToolUse", "held.py")
        table.row("edit hook, a held file", seconds)

        seconds = time_hook("SessionStart")
        table.row("start hook", seconds)

        seconds = time_hook("UserPromptSubmit")
        table.row("prompt hook, no news", seconds, target=HOOK_TARGET)

        seconds = time_hook("PostToolUse", "free.py")
        table.row("hook after a tool, no news", seconds, target=HOOK_TARGET)

        seconds = time_hook("PostToolUse", "free.py", in_shell=True)
        table.row("the same, with the shell that an agent starts it in", seconds)


def report_project_hook(table, acm):
    """Print the time of a project's hook after a tool.

    A project's hooks start acm from PATH, and give way to the user's own.
    """
    acm("setup", "gemini", "--scope", "project")
    command = ["sh", "-c", hook_line(acm.cwd / ".gemini/settings.json", "AfterTool")]
    folder = acm.cwd.parent / "on-path"
    program = write(folder / "acm", acm.script.read_bytes())
    program.chmod(0o755)
    env = {**os.environ, "PATH": f"{folder}:{table.python.parent}:{os.environ['PATH']}"}
    payload = {"session_id": "looker", "cwd": str(acm.cwd), "tool_name": "glob"}
    data = json.dumps(payload).encode()
    seconds = table.paired(partial(timed, subprocess.run, command, input=data, env=env), TRIES)
    table.row("the same, from a project's settings", seconds)
