"""The lines that setup registers, and the launcher that they start."""

import json
import os
import subprocess
import sys

import pytest

from support import inner
from support import standin as do
from support.cli import ACM
from support.repos import write
from support.settings import HOOKS, LAUNCHER, command_of, entry, hooks, parsed, start

RULE = "Never book a night bus"
# As much of acm.py as a launcher needs. The real one takes half a second to compile.
STUB = "import sys\nprint({!r}, sys.pycache_prefix, __name__, *sys.argv[1:])\n"


@pytest.fixture
def stub(acm, home, tmp_path):
    """Set acm up, and return a file that its launcher then starts in acm.py's place."""
    acm("setup", "claude")
    path = write(tmp_path / "acm.py", STUB.format("first"))
    launcher = home / LAUNCHER
    write(launcher, launcher.read_text().replace(str(ACM), str(path)))
    (home / ".cache/acm").unlink()  # the other tests' bytecode
    return path


def launch(home, *options):
    python, *start = command_of(entry(home, "claude"))[:4]
    return subprocess.run([python, *options, *start, "hello"], capture_output=True, text=True)


def test_each_line_is_short_has_no_code_and_names_acm_and_its_event(acm, home, sandbox):
    acm("setup", *HOOKS)
    start = f"{sandbox.bin}/python3 -I -S {home}/.config/acm/launcher.py"
    assert hooks(home, "codex")["SessionStart"] == [
        (None, f"{start} hook start --harness codex; exit 0")
    ]
    for agent in HOOKS:
        assert command_of(entry(home, agent))[:4] == start.split()
        for found in hooks(home, agent).values():
            assert all(line.removeprefix("{ ").startswith(f"{start} hook ") for _, line in found)
    assert len((home / LAUNCHER).read_text().splitlines()) < 30


@pytest.mark.parametrize(
    ("agent", "key"), [("codex", "statusMessage"), ("claude", "statusMessage"), ("gemini", "name")]
)
def test_hooks_are_named_where_an_agent_shows_names(acm, home, agent, key):
    acm("setup", agent)
    groups = [group for (group,) in parsed(home / HOOKS[agent][0])["hooks"].values()]
    assert all(hook[key].startswith("acm") for group in groups for hook in group["hooks"])


@pytest.mark.parametrize("agent", HOOKS)
def test_the_hook_before_a_tool_is_only_for_edits(acm, home, agent):
    acm("setup", agent)
    before = {"pretooluse", "beforetool"}
    ((matcher, _),) = next(
        one for name, one in hooks(home, agent).items() if name.lower() in before
    )
    assert {"Write", "write_file", "create"} & set(matcher.split("|"))
    assert not {"Bash", "Shell", "bash", "run_shell_command"} & set(matcher.split("|"))


def test_cursors_line_takes_the_input_that_is_put_after_it(acm, home, project):
    acm("setup", "cursor")
    acm("note", RULE, "--tier", "long")
    ((_, line),) = hooks(home, "cursor")["sessionStart"]
    payload = json.dumps({"conversation_id": "one", "workspace_roots": [str(project)]})
    command = ["sh", "-c", f"{line} <<'END'\n{payload}\nEND"]
    assert RULE in subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)


@pytest.mark.parametrize("payload", ["", "{broken", '{"conversation_id": "one"}'])
def test_cursor_is_always_told_that_an_edit_may_go_ahead(acm, state, payload):
    write(state / "memory.sqlite3", b"junk" * 3000)
    said = acm("hook", "edit", "--harness", "cursor", stdin=payload)
    assert json.loads(said) == {"permission": "allow"}


def test_an_update_of_the_same_size_and_date_is_run(home, stub):
    for version in ("first", "other"):
        write(stub, STUB.format(version))
        os.utime(stub, (1, 1))
        assert launch(home).stdout == f"{version} None __main__ hello\n"


def test_the_bytecode_is_kept_in_the_cache_and_used(home, stub):
    launch(home)
    (cached,) = (home / ".cache").rglob("*.pyc")
    write(cached, cached.read_bytes().replace(b"first", b"saved"))
    assert launch(home).stdout.startswith("saved")
    assert list(stub.parent.iterdir()) == [stub]


def test_a_python_keeps_its_own_place_for_its_librarys_bytecode(home, stub, tmp_path):
    """Apple's has one."""
    printed = launch(home, "-B", "-X", f"pycache_prefix={tmp_path}").stdout
    assert printed.split()[1] == str(tmp_path)


def test_acm_starts_where_nothing_can_be_cached(acm, home, stub, standin):
    write(home / ".cache/acm", "in the way")
    assert launch(home).stdout.startswith("first")
    standin("codex")
    assert acm.json("delegate", "codex", "Work")["jobs"][0]["state"] == "done"


def test_a_missing_acm_is_named_in_one_line_and_is_no_refusal(home, stub):
    stub.unlink()
    done = launch(home)
    assert (done.returncode, done.stdout) == (1, "")
    assert [str(stub) in line for line in done.stderr.splitlines()] == [True]


def test_a_server_with_a_short_path_finds_git_and_the_agents(acm, home, project, standin, tmp_path):
    standin("codex", do.edit("plan.md"), do.say("Done."))
    acm("setup", "claude")
    server = start(entry(home, "claude"), project, "claude", env={"PATH": tmp_path})
    task = {"to": "codex", "task": "Plan", "worktree": True}
    (job,) = server.call("delegate", summary="Plan", tasks=[task])["jobs"]
    assert (job["state"], job["files"]) == ("done", ["plan.md"])


def test_the_running_python_is_registered_if_none_on_path_will_do(acm, home, tmp_path):
    write(tmp_path / "python3", "#!/bin/sh\nexit 1\n").chmod(0o755)
    running = os.path.realpath(sys.executable)
    command = [running, *acm.argv("setup", "claude")[1:]]
    subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, check=True)
    assert entry(home, "claude")["command"] == running


def test_cursor_gets_that_answer_from_claudes_hook_too(acm):
    said = acm("hook", "edit", "--harness", "claude", stdin='{"conversation_id": "one"}')
    assert json.loads(said) == {"permission": "allow"}


def test_a_path_with_an_accent_starts_in_any_locale(home, stub):
    moved = stub.rename(stub.with_name("é.py"))
    write(home / LAUNCHER, inner.launcher_for(moved))
    command = command_of(entry(home, "claude"))[:4]
    command[1:2] = ["-X", "utf8=0"]
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output(command, env=env).startswith(b"first")


def test_no_entry_is_written_if_the_launcher_cannot_be(acm, home):
    write(home / ".config/acm", "in the way")
    assert "launcher.py cannot be written" in acm.run("setup", "claude", code=1).stderr
    assert not (home / ".claude.json").exists()


def test_the_launcher_stays_for_a_folder_that_the_environment_does_not_name(acm, home, tmp_path):
    at_work = acm.using(env={"CLAUDE_CONFIG_DIR": tmp_path})
    acm("setup", "claude")
    at_work("setup", "claude")
    at_work("setup", "--remove")
    assert (home / LAUNCHER).exists()
    acm("setup", "--remove", "--portable")
    assert not (home / LAUNCHER).exists()


def test_the_launcher_stays_until_the_last_agent_goes(acm, home):
    acm("setup", "codex", "claude")
    acm("setup", "codex", "--remove")
    assert (home / LAUNCHER).exists()
    acm("setup", "claude", "--remove")
    assert not (home / LAUNCHER).parent.exists()
