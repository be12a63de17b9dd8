"""The scaffolding's own promises, on which the other tests rely."""

import contextlib
import hashlib
import json
import os
import shutil
import sqlite3
import subprocess

import pytest

from support import samples
from support import standin as do
from support.chats import ENDINGS, FORMS
from support.cli import Cli
from support.repos import snapshot, write
from support.sandbox import REAL_HOME, Sandbox, process, until
from support.streams import STREAMS


def headless(agent, *args, stdin=""):
    return subprocess.run(
        [agent.program, *args], input=stdin, capture_output=True, encoding="utf-8"
    )


def test_nothing_of_the_machine_is_in_reach(sandbox):
    assert os.environ.keys() - {"PYTEST_CURRENT_TEST"} == sandbox.environment().keys()
    assert not any(
        map(
            shutil.which,
            ("codex", "claude", "opencode", "cursor-agent", "gemini", "copilot", "herdr"),
        )
    )
    assert list(sandbox.home.iterdir()) == []


@pytest.mark.parametrize("home", [None, REAL_HOME])
def test_the_real_home_is_refused(acm, home):
    with pytest.raises(RuntimeError, match="throwaway"):
        acm.using(env={"HOME": home}).environment()


def test_a_sandbox_ends_its_detached_processes_and_no_others(tmp_path, project):
    def detach(cwd):
        return int(
            subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True, cwd=cwd)
        )

    with Sandbox(tmp_path) as inner:
        ours, neighbour = detach(inner.cwd), detach(project)
    assert not process(ours)
    assert process(neighbour)


def test_a_detached_process_is_seen_even_in_the_middle_of_an_exec(sandbox):
    restart = 'exec "$1" -c "$0" "$0" "$1"'
    shell = sandbox.bin / "sh"
    subprocess.run([shell, "-c", '"$@" &', "sh", shell, "-c", restart, restart, shell], cwd="/")
    assert all(sandbox.processes() for _ in range(300))


def test_cached_bytecode_runs_like_a_script(tmp_path):
    script = write(
        tmp_path / "echo.py", "import sys\nprint(__name__, __file__, sys.argv)\nsys.exit(3)\n"
    )
    plain = Cli(tmp_path, script=script)
    assert plain.using(cache=tmp_path / "cache")("a", "é", code=3) == plain("a", "é", code=3)
    assert list((tmp_path / "cache").rglob("echo.*.pyc"))


def test_samples_move_whole(tmp_path, home):
    project = tmp_path / "my trip_é"
    samples.install(project, *samples.EVERY, "codex-index")
    for name, data in snapshot(home).items():
        assert b"/home/dev" not in data and "home-dev" not in name, name

    (later,) = home.glob(".codex/sessions/*/*/*/*_*.jsonl")
    base = json.loads(later.read_bytes().split(b"\n")[0])["payload"]["history_base"]
    (earlier,) = later.parent.glob(f"*{base['thread_id']}.jsonl")
    undone = earlier.read_bytes()[base["end_byte_offset"] :].split(b"\n")[0]
    assert json.loads(undone)["ordinal"] == base["end_ordinal_exclusive"]

    (store,) = home.glob(f".cursor/chats/{hashlib.md5(bytes(project)).hexdigest()}/*/store.db")
    with contextlib.closing(sqlite3.connect(store)) as db:
        blobs = dict(db.execute("SELECT id, data FROM blobs"))
        meta = json.loads(bytes.fromhex(db.execute("SELECT value FROM meta").fetchone()[0]))
    assert all(hashlib.sha256(data).hexdigest() == name for name, data in blobs.items())
    messages = [name for name, data in blobs.items() if data.startswith(b"{")]
    assert all(bytes.fromhex(name) in blobs[meta["latestRootBlobId"]] for name in messages)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("form", FORMS)
def test_built_chats_are_json_lines_that_hold_every_turn(project, form, ending):
    actions = [
        {"run": "make", "output": "boom", "exit": 2},
        {"edit": "a.md"},
        {"plan": [["Pack", "completed"]]},
    ]
    turns = (
        {"user": f"京都 {n} \ud83d", "actions": [*actions, {"call": "context"}]} for n in range(3)
    )
    chat = FORMS[form](project, turns, ending, at=1_800_000_000)
    text = json.dumps(
        [json.loads(line) for line in chat.path.read_bytes().splitlines()], ensure_ascii=False
    )
    assert all(
        part in text
        for part in ("京都 0 \ud83d", "京都 2", "boom", "a.md", "Pack", "mcp__acm__context")
    )
    assert ("hit your" in text, "interrupted by" in text or "aborted" in text) == (
        ending == "limit",
        ending == "interrupted",
    )
    assert chat.path.stat().st_mtime == pytest.approx(1_800_000_000, abs=5)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stand_in_follows_its_scripts_in_order(standin, name):
    agent = standin(name, do.edit("a.md", "é"), do.run("cat a.md; exit 3"), do.say("Finished."))
    agent.then(do.replay("done")).then(do.stderr("broken"), do.exit(7), when="crash")
    assert headless(agent, "--version").stdout.strip() == do.VERSIONS[name]

    first, crash, second = (headless(agent, "-x", stdin=text) for text in ("one", "crash", "two"))
    assert [(run.argv, run.stdin) for run in agent.runs] == [
        (["-x"], text) for text in ("one", "crash", "two")
    ]
    assert agent.runs[0].ran == [{"line": "cat a.md; exit 3", "output": "é", "exit": 3}]
    assert "Finished." in str([json.loads(line) for line in first.stdout.splitlines()])
    assert (crash.returncode, crash.stdout, crash.stderr) == (7, "", "broken\n")
    assert agent.runs[2].chat in second.stdout and "/home/dev" not in second.stdout


def test_a_stand_in_waits_and_then_hits_its_limit(standin, tmp_path, home):
    steps = (
        do.grandchild(),
        do.wait_for(tmp_path / "go"),
        do.transcript(ending="limit"),
        do.replay("limit"),
    )
    agent = standin("claude", *steps)
    worker = subprocess.Popen(["claude", "--session-id", "abc"], stdin=subprocess.DEVNULL)
    assert process(until(lambda: agent.started().grandchildren)[0])
    assert worker.poll() is None
    (tmp_path / "go").touch()
    assert worker.wait(20) == 1
    assert list(home.glob(".claude/projects/*/abc.jsonl"))


def test_a_herdr_pane_runs_a_line_on_a_terminal(herdr, project):
    def call(*args):
        return subprocess.run(["herdr", "--session", "acm", *args], capture_output=True, text=True)

    assert "server_not_running" in call("workspace", "list").stderr
    server = subprocess.Popen(["herdr", "--session", "acm", "server"])
    until(lambda: call("workspace", "list").returncode == 0)
    made = call(
        "workspace",
        "create",
        "--cwd",
        project,
        "--label",
        "trip",
        "--env",
        "CITY=Nara",
        "--no-focus",
    )
    pane = json.loads(made.stdout)["result"]["root_pane"]["pane_id"]
    assert (
        call(
            "pane", "run", pane, 'test -t 0 && echo "$CITY?" && read day && echo "$day in $PWD"'
        ).stdout
        == ""
    )
    herdr.shows(pane, "Nara?")
    herdr.type(pane, "Monday")
    herdr.shows(pane, f"Monday in {project}")

    call(
        "pane",
        "report-agent",
        pane,
        "--source",
        "custom:acm",
        "--agent",
        "codex",
        "--state",
        "blocked",
    )
    assert herdr.states(pane) == [herdr.panes()[0]["agent_status"]] == ["blocked"]
    herdr.fail("pane close", "timeout")
    assert json.loads(call("pane", "close", pane).stderr)["error"]["code"] == "timeout"
    call("session", "stop", "acm")
    assert server.wait(20) == 0


def test_a_command_remembers_nothing_of_the_one_before(acm):
    assert "cannot" in acm.using(env={"ACM_JOB": "j_0"}).run("backup", code=1).stderr
    assert "path" in acm.json("backup")
