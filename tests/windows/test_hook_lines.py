"""The hook lines that setup writes on Windows, in real PowerShell and bash.

Both shells are Linux's. What they find at C:/…/python.exe hands over to Windows's Python.
"""

import json
import os
import shlex
import subprocess
from pathlib import PureWindowsPath

import pytest

from support.cli import ACM, Cli
from support.hooks import HookedChat
from support.platforms import on
from support.repos import write
from support.settings import HOOKS, LAUNCHER, hooks
from support.wine import DOTNET, POWERSHELL, PYTHON_FOLDER
from support.wrappers import spoil_unnoticed, wrapper

RULE = "Never book a night bus to 京都"
SHELLS = [(agent, "powershell") for agent in HOOKS] + [("claude", "bash")]
# Linux's PowerShell runs no program from a drive, so this looks it up in a folder of that name.
ON_DRIVE = """\
$ExecutionContext.InvokeCommand.CommandNotFoundAction = {
    param($name, $lookup)
    $path = "$env:DRIVES/$name"
    if (Test-Path -LiteralPath $path) { $lookup.Command = Get-Command $path }
}
"""
TOKENS = """\
$tokens = $errors = $null
$null = [Management.Automation.Language.Parser]::ParseInput($env:LINE, [ref]$tokens, [ref]$errors)
$tokens.Kind + $errors.Message
"""


@pytest.fixture
def drive(machine, tmp_path):
    """Return the folder that the shells take for C:."""
    handing_over = ["env", *map("=".join, machine.variables().items()), machine.wine]
    script = f"""#!/bin/sh
cd {shlex.quote(str(machine.home))}
exec {shlex.join([*handing_over, str(machine.python)])} "$@"
"""
    write(tmp_path / "C:" / PYTHON_FOLDER / "python.exe", script).chmod(0o755)
    return tmp_path / "C:"


def powershell(script, data=b"", **variables):
    command = [POWERSHELL, "-NoProfile", "-NonInteractive", "-Command", script]
    env = os.environ | DOTNET | variables
    return subprocess.run(command, input=data, env=env, capture_output=True, timeout=60)


class WindowsChat(HookedChat):
    """A chat whose hooks a Windows shell runs."""

    def __init__(self, acm, agent, shell, drive):
        super().__init__(acm, agent)
        self.loads = [(acm.machine.home, agent, False)]
        self.folder = PureWindowsPath(acm.machine.spelled(acm.cwd))
        self.shell = shell
        self.drive = drive

    def run(self, line, data):
        if self.shell == "bash":
            command = ["bash", "-c", line]
            return subprocess.run(command, input=data, cwd=self.drive.parent, capture_output=True)
        if self.agent == "cursor":
            line = f"$env:INPUT | & {line}"
        if self.agent == "gemini":
            line += "; if ($LASTEXITCODE -ne 0) { exit $LASTEXITCODE }"
        return powershell(ON_DRIVE + line, data, DRIVES=str(self.drive.parent), INPUT=data.decode())


@pytest.mark.parametrize(("agent", "shell"), SHELLS)
def test_notes_arrive_a_held_file_is_refused_and_nothing_missing_stops_an_edit(
    acm, home, drive, agent, shell
):
    acm = acm.using(flags=("--home", "~/a $store `of “mine” & (more)"))
    acm("setup", agent)
    acm("note", RULE, "--tier", "long")
    acm.connect("opencode2").call("context", hold=["plan.md"])
    chat = WindowsChat(acm, agent, shell, drive)
    assert RULE in chat.told()
    assert "plan.md is held" in chat.edit("plan.md")
    assert chat.edit("hotels.md") == ""
    for needed in (acm.script, home / LAUNCHER, drive / PYTHON_FOLDER / "python.exe"):
        needed.unlink()
        assert chat.edit("plan.md") == ""


def test_no_line_needs_more_than_the_stock_powershell(acm, home, project):
    acm("setup", *HOOKS)
    acm("setup", *HOOKS, "--scope", "project")
    places = [(home, agent) for agent in HOOKS] + [(project, agent, True) for agent in HOOKS]
    lines = [line for place in places for found in hooks(*place).values() for _, line in found]
    kinds = set(powershell(TOKENS, LINE="\n".join(lines)).stdout.decode().split())
    assert "Semi" in kinds
    words = {"Generic", "Identifier", "Parameter", "StringExpandable", "Number", "Exit"}
    assert kinds - words == {"Semi", "NewLine", "EndOfInput"}
    copilots = json.loads((home / HOOKS["copilot"][0]).read_text())["hooks"]
    assert all(hook["powershell"] == hook["bash"] for (hook,) in copilots.values())


def test_doctor_runs_the_lines_in_powershell(sandbox, run_sandbox):
    """Wine cannot run PowerShell, so this acm is Linux's, and is told that it is on Windows."""
    acm = on("win32", Cli(sandbox.cwd, cache=run_sandbox.root / "bytecode", env=DOTNET))
    acm("setup", "gemini")
    assert "powershell is not on PATH" in acm("doctor", code=1)
    (sandbox.bin / "pwsh.exe").symlink_to(POWERSHELL)
    assert "hooks are in place" in acm("doctor")


def test_the_readmes_wrapper_compiles_acm_once(acm, machine, project):
    script = write(machine.programs / "acm.py", ACM.read_bytes())
    python = f'@"{machine.spelled(machine.python)}" '  # which is not on this machine's PATH
    write(machine.programs / "acm.cmd", wrapper("bat").replace("@python ", python))
    assert "problems" not in acm.json("setup", "codex", "--scope", "project")
    acm("note", RULE, "--tier", "long")
    ((_, line),) = hooks(project, "codex", True)["SessionStart"]

    def told(chat):
        payload = json.dumps({"session_id": chat, "cwd": machine.spelled(project)})
        hook = machine.start("cmd", "/c", *line.removesuffix("; exit 0").split())
        output, _ = hook.communicate(payload.encode(), timeout=60)
        return json.loads(output)["hookSpecificOutput"]["additionalContext"]

    assert RULE in told("first")
    spoil_unnoticed(script)
    assert RULE in told("second")
