"""Hooks that start acm from PATH run it from cached bytecode, from the second one on."""

import json
import shutil
import subprocess

import pytest

from support.cli import ACM
from support.repos import write
from support.settings import HOOKS, hooks, parsed
from support.wrappers import spoil_unnoticed, wrapper

RULE = "Never book a night bus"
# As much of acm.py as the shortcut needs. It says whether the launcher has started it.
STUB = "#!/usr/bin/env python3\nimport sys\nprint({!r}, bool(sys.flags.isolated), sys.argv[1])\n"

pytestmark = pytest.mark.empty_home


def install(path, content):
    write(path, content).chmod(0o755)


@pytest.fixture
def start_hook(acm, project, sandbox):
    """Runs the project's start hook in a shell, having done so once with acm.py on PATH."""
    install(sandbox.bin / "acm", ACM.read_bytes())
    acm("setup", "codex", "--scope", "project")
    acm("note", RULE, "--tier", "long")
    ((_, line),) = hooks(project, "codex", True)["SessionStart"]
    payload = json.dumps({"session_id": "one", "cwd": str(project)})

    def run(shell="sh"):
        options = {"input": payload, "capture_output": True, "text": True, "check": True}
        return subprocess.run([shell, "-c", line], **options).stdout.strip()

    assert RULE in run()
    return run


def test_the_second_hook_says_the_same_and_an_update_takes_effect(start_hook, sandbox):
    assert RULE in start_hook()
    install(sandbox.bin / "acm", STUB.format("updated"))
    for shell in filter(shutil.which, ("sh", "bash", "zsh", "fish")):
        assert start_hook(shell) == "updated True hook"


def test_path_decides_which_acm_runs(start_hook, sandbox, tmp_path, monkeypatch):
    install(tmp_path / "earlier/acm", STUB.format("earlier"))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path / "earlier"), prepend=":")
        assert start_hook() == "earlier False hook"
    (sandbox.bin / "acm").unlink()
    assert start_hook() == ""


def test_without_its_launcher_the_plain_script_runs(start_hook, home, sandbox):
    (launcher,) = (home / ".cache/acm").glob("launcher-*.py")
    launcher.unlink()
    install(sandbox.bin / "acm", STUB.format("plain"))
    assert start_hook() == "plain False hook"


def test_a_team_with_windows_is_told_and_copilot_has_a_line_for_it(acm, project):
    assert "run this setup there" in acm("setup", "copilot", "--scope", "project")
    (hook,) = parsed(project / HOOKS["copilot"][1])["hooks"]["postToolUse"]
    assert hook["powershell"] == "acm hook tool --harness copilot --project; exit 0"
    assert hook["bash"] == f'env PATH="$HOME/.cache/acm/bin:$PATH" {hook["powershell"]}'


def test_the_readmes_wrapper_spares_a_line_from_windows_the_compiling(acm, project, sandbox):
    script = write(sandbox.bin / "acm.py", ACM.read_bytes())
    install(sandbox.bin / "acm", wrapper("bash").replace("exec python ", "exec python3 "))
    assert "problems" not in acm.json("setup", "copilot", "--scope", "project")
    acm("note", RULE, "--tier", "long")
    (hook,) = parsed(project / HOOKS["copilot"][1])["hooks"]["sessionStart"]

    def told(chat):
        payload = json.dumps({"sessionId": chat, "cwd": str(project)})
        command = ["sh", "-c", hook["powershell"]]
        return subprocess.run(command, input=payload, capture_output=True, text=True).stdout

    assert RULE in told("first")
    spoil_unnoticed(script)
    assert RULE in told("second")
    write(script, STUB.format("updated"))
    assert told("third") == "updated True hook\n"
