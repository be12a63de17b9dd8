"""The Windows and macOS branches, as far as Linux allows. windows/ has the rest of Windows."""

import json
import os
import shutil
import subprocess
import sys
import time
import unicodedata
from pathlib import Path

import pytest

from support import inner, samples
from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.faults import under
from support.mcp import Client
from support.platforms import NO_PROC, NPM_SHIM, on
from support.repos import make_repo, write
from support.sandbox import process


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


@pytest.mark.parametrize(("target", "runner"), [("cli.js", "node.exe"), ("tool.exe", None)])
def test_a_cmd_shim_is_bypassed_for_the_program_that_it_starts(
    acm, project, sandbox, standin, target, runner
):
    CodexChat(project, [{"user": 'Mind "this" & %PATH% | that'}])
    agent = standin("claude", do.exit(7))
    program = write(sandbox.bin / "node_modules/tool" / target, "")
    agent.program.replace(sandbox.bin / runner if runner else program)
    write(sandbox.bin / "claude.cmd", NPM_SHIM.format(target)).chmod(0o755)
    on("win32", acm).run("resume", "--in", "claude", code=7)
    *script, prompt = agent.runs[0].argv
    assert script == ([str(program)] if runner else [])
    assert 'Mind "this" & %PATH% | that' in prompt


def test_any_other_batch_file_is_refused(acm, project, sandbox):
    CodexChat(project, [{"user": "Book the ferry"}])
    write(sandbox.bin / "claude.cmd", "@echo off\r\npowershell -File claude.ps1 %*\r\n").chmod(
        0o755
    )
    assert "claude.cmd" in on("win32", acm).json("resume", "--in", "claude", code=1)["message"]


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
assert [one.pid for one in processes() if one.parent == os.getpid()] == [shell.pid]
parent, line = next(ancestors())
assert parent == os.getppid() and "pytest" in line
end_processes({shell.pid: "born at another time"})
assert shell.poll() is None
end_processes({shell.pid: found.birth})
"""
    assert [process(int(pid)) for pid in evaluate(acm, code).split()] == [None, None]


def test_without_proc_a_marked_orphan_is_found_and_an_app_is_not(acm, tmp_path):
    write(tmp_path / "Applications/Editor", Path(shutil.which("sleep")).read_bytes()).chmod(0o755)
    code = f"""\
def orphan(program, mark):
    line = f"MARK={{mark}} {{program}} 600 >/dev/null 2>&1 & echo $!"
    return int(subprocess.check_output(["sh", "-c", line]))
ours = orphan("sleep", "a")
orphan("sleep", "ab")
orphan("{tmp_path}/Applications/Editor", "a")
time.sleep(0.2)
print(list(orphans_with("MARK=a")) == [ours])
"""
    assert evaluate(acm, f"import time\n{code}") == b"True\n"


def test_a_sandbox_that_refuses_ps_stops_nothing(acm, sandbox):
    (sandbox.bin / "ps").unlink()
    write(sandbox.bin / "ps", b"\0").chmod(0o755)
    assert on("darwin", acm).json("note", "Book the ferry")["id"]


def test_on_macos_a_file_is_named_as_git_names_it(acm, project):
    write(project / unicodedata.normalize("NFD", "menú.md"), "Soup")
    held = on("darwin", acm).json("context", "--hold", "menú.md")["held"]
    assert [hold["path"] for hold in held] == [unicodedata.normalize("NFC", "menú.md")]


def test_windows_quotes_a_command_for_its_own_shell(acm, project, standin):
    standin("codex")
    (project / "my docs").mkdir()
    (job,) = acm.using(cwd=project / "my docs").json("delegate", "codex", "Work")["jobs"]
    line = on("win32", acm).json("read", job["id"])["open"]
    assert line.startswith(f'cd /"{str(project)[1:]}/my docs"; codex ')


def test_codexs_open_chat_is_found_though_its_files_time_stands_still(acm, project):
    """As when WSL reads a Windows home. On Windows itself, it may stand still for over a week."""
    for minutes in range(25):
        CodexChat(project, [{"user": "Earlier"}], at=time.time() - 7200 - 60 * minutes)
    turn = {"user": "Book the ferry", "actions": [{"edit": "ferry.md"}]}
    chat = CodexChat(project, [turn], "limit", at=time.time() - 30)
    os.utime(chat.path, (time.time() - 6 * 86400,) * 2)
    assert acm.json("chats")["chats"][0]["chat"] == chat.id
    assert chat.id in json.dumps(acm.json("context")["stopped"])
    chat.add([turn], "unfinished")
    os.utime(chat.path, (time.time() - 6 * 86400,) * 2)
    assert "ferry.md" in json.dumps(acm.json("context", "--profile", "afresh")["editing"])


def test_claudes_powershell_commands_are_handed_on(acm, project):
    actions = [{"run": "Invoke-Pester", "output": "1 failed", "exit": 3}]
    chat = ClaudeChat(project, [{"user": "Fix the fares", "actions": actions}])
    write(chat.path, chat.path.read_text().replace('"Bash"', '"PowerShell"'))
    assert acm.json("resume")["failed"]["command"] == "Invoke-Pester"


@pytest.fixture
def accented(acm, tmp_path):
    """Return a Cli in a folder with a decomposed name, and the composed name of that folder."""
    stored, composed = (
        tmp_path / unicodedata.normalize(form, "diseño-여행") for form in ("NFD", "NFC")
    )
    make_repo(stored)
    return on("darwin", acm.using(cwd=stored)), composed


def test_on_macos_claudes_composed_folder_is_the_disks_decomposed_one(accented):
    mac, composed = accented
    chat = ClaudeChat(composed, [{"user": "Book the ferry", "actions": [{"edit": "docs/a.md"}]}])
    write(chat.path.with_name("memory") / "ferry.md", "The ferry leaves at nine.")
    assert [one["chat"] for one in mac.json("chats")["chats"]] == [chat.id]
    assert mac.json("resume")["files"] == ["docs/a.md"]
    assert "leaves at nine" in mac("context", "--harness", "codex")


def test_on_macos_a_hold_covers_both_spellings_of_a_folder_and_a_file(accented):
    mac, composed = accented
    holder = Client(mac, "codex")
    holder.call("context", hold=[unicodedata.normalize("NFD", "menú.md")])
    for name, is_refused in (("menú.md", True), ("menu.md", False)):
        edit = {"tool_name": "Edit", "tool_input": {"file_path": str(composed / name)}}
        payload = json.dumps({"session_id": "other", "cwd": str(composed), **edit})
        assert ("deny" in mac("hook", "edit", "--harness", "claude", stdin=payload)) is is_refused


def test_on_linux_the_two_spellings_are_two_folders(acm, accented):
    mac, composed = accented
    ClaudeChat(make_repo(composed), [{"user": "Book the ferry"}])
    assert "chats" not in acm.using(cwd=mac.cwd).json("chats")


def test_geminis_chats_are_found_where_its_macos_sandbox_keeps_them(acm, project, home):
    samples.install(project, "gemini")
    expected = acm.json("chats")["chats"]
    (home / ".gemini").rename(home / ".cache/.gemini")
    assert acm.json("chats", "--profile", "afresh")["chats"] == expected


def test_on_macos_an_agent_in_a_usual_folder_is_found_without_its_path(acm, project, home, standin):
    CodexChat(project, [{"user": "Book the ferry"}])
    (home / ".local/bin").mkdir(parents=True)
    standin("claude", do.exit(7)).program.rename(home / ".local/bin/claude")
    assert acm.json("resume", "--in", "claude", code=1)["error"] == "not_installed"
    on("darwin", acm).run("resume", "--in", "claude", code=7)


def test_an_older_python_is_told_in_one_line_what_acm_needs(acm):
    """`make lint` checks that 3.8 can parse the file."""
    older = (
        "import sys\nclass Version(tuple):\n    minor = 8\nsys.version_info = Version((3, 8, 10))"
    )
    (line,) = under(acm.using(launcher=None), older).run("setup", code=1).stderr.splitlines()
    assert "needs Python 3.9" in line and "3.8" in line


def test_the_first_line_that_python_3_7_cannot_parse_says_so_too(acm):
    lines = acm.script.read_text().splitlines()
    first = next(line for line in lines if " := " in line)
    assert "needs Python 3.9" in first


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
