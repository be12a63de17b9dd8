"""The Windows and macOS branches, as far as Linux allows.

acm is told that it runs there, and the rest is real.
"""

import json
import subprocess
import sys

import pytest

from support import inner, samples
from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.faults import under
from support.mcp import Client
from support.repos import write
from support.sandbox import process, until

NPM_SHIM = (
    '@ECHO off\r\nIF EXIST "%dp0%\\node.exe" (\r\n  SET "_prog=%dp0%\\node.exe"\r\n)\r\n'
    'endLocal & goto #_undefined_# 2>NUL || title %COMSPEC% & "%_prog%"'
    '  "%dp0%\\node_modules\\tool\\{}" %*\r\n'
)
# Windows finds NAME.cmd for NAME, and takes creation flags, which are recorded here.
WINDOWS = """\
import json, os, shutil, subprocess
which, start = shutil.which, subprocess.Popen.__init__
shutil.which = lambda name, **options: which(name + ".cmd", **options) or which(name, **options)
def record(self, command, **options):
    with open(os.path.expanduser("~/started"), "a") as file:
        flags = options.pop("creationflags", 0)
        print(json.dumps([command, flags, options.get("start_new_session")]), file=file)
    start(self, command, **options)
subprocess.Popen.__init__ = record
"""
NO_PROC = (
    "import os\nexists = os.path.exists\n"
    "os.path.exists = lambda p: not str(p).startswith('/proc') and exists(p)\n"
)


def on(platform, acm):
    """Show the other platform's name to acm alone.

    The standard library would look for modules that are not here.
    """
    disguise = f"""\
import builtins, sys
class Disguised:
    platform = {platform!r}
    def __getattr__(self, name):
        return getattr(sys, name)
def disguising(name, scope=None, *rest, real=builtins.__import__, **options):
    ours = (scope or {{}}).get("__file__") == {str(acm.script)!r}
    if ours and name == "fcntl" and Disguised.platform == "win32":
        raise ImportError(name)
    return Disguised() if ours and name == "sys" else real(name, scope, *rest, **options)
builtins.__import__ = disguising
"""
    return under(
        acm.using(launcher=None),
        disguise + {"win32": WINDOWS + NO_PROC, "darwin": NO_PROC, "linux": ""}[platform],
    )


def started(home):
    return [json.loads(line) for line in (home / "started").read_text().splitlines()]


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_a_server_remembers_searches_and_resumes(acm, project, platform):
    chat, server = (
        CodexChat(project, [{"user": "Book the ferry"}]),
        Client(on(platform, acm), "claude"),
    )
    note = server.call("note_add", text="README.md names the ferry")["id"]
    assert [hit["id"] for hit in server.call("note_search", query="ferry")["hits"]] == [
        note,
        f"{chat.id}#1",
    ]
    assert server.call("resume")["chat"] == chat.id
    write(project / "README.md", "changed")
    assert server.call("context")["stale"] == [{"id": note, "files": ["README.md"]}]
    assert (server.close(), server.stderr) == (0, "")


@pytest.mark.parametrize(
    ("platform", "clash"), [("linux", False), ("darwin", True), ("win32", True)]
)
def test_letter_case_tells_held_paths_apart_only_on_linux(acm, platform, clash):
    there = on(platform, acm)
    there("context", "--hold", "Docs", "--harness", "codex")
    assert (
        "busy" in there.json("context", "--hold", "docs/Plan.md", "--harness", "gemini")
    ) is clash


def test_on_macos_a_chat_is_the_projects_whatever_the_case_of_its_folder(acm, project):
    """There, both spellings lead to one folder, and resolving a path keeps its given case."""
    spelled = project.with_name("TRIP")
    spelled.mkdir()
    (spelled / ".git").symlink_to(project / ".git")
    chat = CodexChat(spelled, [{"user": "Book the ferry"}])
    assert [one["chat"] for one in on("darwin", acm).json("chats").get("chats", ())] == [chat.id]


@pytest.mark.parametrize(
    ("platform", "folder", "env"),
    [
        ("darwin", "Library/Application Support", {}),
        ("win32", "AppData/Roaming", {}),
        ("win32", "Moved", {"APPDATA"}),
    ],
)
def test_an_editors_chats_are_found_where_the_platform_keeps_them(
    acm, project, home, platform, folder, env
):
    samples.install(project, "cursor-ide")
    expected = acm.json("chats")["chats"]
    (home / folder).mkdir(parents=True)
    (home / ".config/Cursor").rename(home / folder / "Cursor")
    assert "chats" not in acm.json("chats")
    assert (
        on(platform, acm).using(env=dict.fromkeys(env, home / folder)).json("chats")["chats"]
        == expected
    )


@pytest.mark.parametrize(("target", "runner"), [("cli.js", "node"), ("tool.exe", None)])
def test_a_cmd_shim_is_bypassed_for_the_program_that_it_starts(
    acm, project, home, sandbox, standin, target, runner
):
    CodexChat(project, [{"user": 'Mind "this" & %PATH% | that'}])
    agent = standin("claude", do.exit(7))
    program = write(sandbox.bin / "node_modules/tool" / target, "")
    agent.program.replace(sandbox.bin / runner if runner else program)
    write(sandbox.bin / "claude.cmd", NPM_SHIM.format(target)).chmod(0o755)
    on("win32", acm).run("resume", "--in", "claude", code=7)
    *command, prompt = started(home)[-1][0]
    assert command == [runner, str(program)][not runner :]
    assert 'Mind "this" & %PATH% | that' in prompt
    assert agent.runs[0].argv[-1] == prompt


def test_any_other_batch_file_is_refused(acm, project, sandbox):
    CodexChat(project, [{"user": "Book the ferry"}])
    write(sandbox.bin / "claude.cmd", "@echo off\r\npowershell -File claude.ps1 %*\r\n").chmod(
        0o755
    )
    assert "claude.cmd" in on("win32", acm).json("resume", "--in", "claude", code=1)["message"]


def test_windows_detaches_with_a_new_group_and_no_window(acm, project, home, state):
    chat = ClaudeChat(project, [{"user": "Book the ferry"}])
    payload = json.dumps({"session_id": chat.id, "cwd": str(project)})
    assert on("win32", acm).run("hook", "stop", "--harness", "claude", stdin=payload).stderr == ""
    ((flags, new_session),) = [options for command, *options in started(home) if "index" in command]
    # The flags are CREATE_NEW_PROCESS_GROUP and CREATE_NO_WINDOW.
    assert (flags, new_session) == (0x200 | 0x8000000, None)
    until((state / "chats.sqlite3").exists)


def evaluate(acm, code):
    """What some code prints, with acm's functions for processes at hand, and no /proc."""
    opening = f"{NO_PROC}import runpy, subprocess, sys\nacm = runpy.run_path({str(acm.script)!r})\n"
    opening += inner.PROCESSES
    return subprocess.check_output([sys.executable, "-I", "-c", opening + code], timeout=60)


def test_without_proc_processes_are_found_with_ps(acm):
    code = """\
shell = subprocess.Popen(
    ["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
)
print(shell.pid, int(shell.stdout.readline()))
(found,) = processes(shell.pid)
assert found.parent == os.getpid()
parent, line = next(ancestors())
assert parent == os.getppid() and "pytest" in line
end_processes({shell.pid: "born at another time"})
assert shell.poll() is None
end_processes({shell.pid: found.birth})
"""
    assert [process(int(pid)) for pid in evaluate(acm, code).split()] == [None, None]


def test_windows_ends_each_process_tree_but_its_own_with_taskkill(acm, sandbox, home):
    write(sandbox.bin / "taskkill", '#!/bin/sh\necho "$@" >> ~/killed\n').chmod(0o755)
    evaluate(acm, "sys.platform = 'win32'\nend_processes({4321: '', os.getpid(): ''})")
    assert (home / "killed").read_text() == "/T /F /PID 4321\n"


def test_windows_quotes_a_command_for_its_own_shell(acm, project, standin):
    standin("codex")
    (project / "my docs").mkdir()
    (job,) = acm.using(cwd=project / "my docs").json("delegate", "codex", "Work")["jobs"]
    assert (
        on("win32", acm)
        .json("read", job["id"])["open"]
        .startswith(f'cd "{project}/my docs" && codex ')
    )


@pytest.mark.parametrize("encoding", ["cp1252", "cp932", "ascii"])
def test_the_consoles_encoding_garbles_nothing(acm, encoding):
    text, legacy = "Café 旅行 😀", acm.using(env={"PYTHONIOENCODING": encoding})
    legacy("note", "-", stdin=f"\ufeff{text}")
    assert text in legacy("notes")
    server = Client(legacy, "claude")
    assert server.call("note_search", query="旅行")["hits"][0]["text"] == text
    assert server.close() == 0


def test_files_are_utf8_whatever_the_locale(acm, project):
    plain = acm.using(
        cache=None, env={"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    )
    chat = ClaudeChat(project, [{"user": "Café 旅行"}])
    chat.path.write_bytes(chat.path.read_bytes().replace(b"\n", b"\r\n"))
    plain("share")
    plain("note", "-", "--tier", "long", stdin="Crème 旅行")
    assert "Crème 旅行" in (project / ".context/CONTEXT.md").read_bytes().decode()
    assert [hit["text"] for hit in plain.json("search", "-", stdin="旅行")["hits"]] == [
        "Crème 旅行",
        "Café 旅行",
    ]
