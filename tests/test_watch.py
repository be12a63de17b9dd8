"""Bare acm, `acm watch` and `acm watch JOB`, in a real tmux at 80 columns."""

import re
import shlex
import time

import pytest

from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.jobs import Boss, Gate
from support.repos import make_repo
from support.sandbox import until
from support.tmux import Tmux


@pytest.fixture
def boss(acm):
    return Boss(acm)


PANE = "=user:"
LONG = "Comparing the ryokans of 京都 and 奈良, " * 8
tmux = Tmux("user")


def in_terminal(acm, *args, rows=24):
    """Run a command in a terminal that stays open, and says how the command exited."""
    line = f'trap : INT; {shlex.join(acm.argv(*args))}; echo "exit $?"; sleep 600'
    tmux("new-session", "-d", "-s", "user", "-x", 80, "-y", rows, "-c", acm.cwd, "sh", "-c", line)


def wrapped():
    """The lines that did not fit on a row."""
    rows = {row.rstrip() for row in tmux.screen(PANE).splitlines()}
    return [
        line
        for line in tmux("capture-pane", "-p", "-J", "-S", "-200", "-t", PANE).splitlines()
        if line.rstrip() not in {"", *rows}
    ]


@pytest.fixture
def bustle(boss, standin, project):
    """A project with a chat, a hold, a note, a blocked job and a running one.

    The returned gate lets the running job end.
    """
    gate = Gate()
    CodexChat(project, [{"user": f"Find a hotel. {LONG}", "assistant": "Found one."}])
    boss.call("context", hold=["budget.md"])
    boss.call("note_add", text=f"Rain is due. {LONG}")
    standin("claude", do.say("QUESTION: Which city?"))
    standin(
        "opencode",
        do.edit("plan.md"),
        do.command("make check", "no", 2),
        do.say(LONG),
        gate.step,
        do.say("Bye."),
    )
    boss.run("claude")
    job = boss.start("opencode")
    until(lambda: "Comparing" in boss.status(job).get("doing", ""))
    return job, gate


def test_bare_acm_shows_where_the_project_stands(acm, bustle):
    in_terminal(acm, rows=40)
    screen = tmux.shows(PANE, "exit 0")
    assert re.search(
        rf"{bustle[0]['id']} +opencode +running .*Write plan.md\n +Comparing the", screen
    )
    assert re.search(r"claude +blocked .*\n +Which city\?", screen)
    assert re.search(r"budget\.md +claude", screen)
    assert re.search(r"codex .*ago .*\n +Find a hotel", screen)
    assert "Rain is due" in screen
    assert wrapped() == []


def test_bare_acm_in_a_pipe_and_as_json(acm, boss, bustle):
    shown = acm()
    assert "Which city?" in shown
    assert "\x1b" not in shown
    assert [job["state"] for job in acm.json()["jobs"]] == ["blocked", "running"]


def test_bare_acm_leaves_its_list_of_chats_to_those_that_are_no_jobs(acm, project):
    acm("note", "Rain is due")
    CodexChat(project, [{"user": "Find a hotel"}])
    CodexChat(project, [{"user": "[acm job j_0123] Pack"}])
    assert "Find a hotel" in acm()
    assert "j_0123" not in acm()
    assert {chat.get("job") for chat in acm.json()["chats"]} == {None, "j_0123"}


def test_bare_acm_says_that_a_folder_is_excluded(acm, project):
    acm("config", "exclude", project)
    assert "not read" in acm()


def test_bare_acm_before_anything_has_happened(acm, state):
    assert "acm setup" in acm()
    assert not state.exists()


def test_watch_redraws_in_place_and_ctrl_c_leaves(acm, boss, bustle):
    job, gate = bustle
    in_terminal(acm, "watch")
    tmux.shows(PANE, "running", "Comparing the", "Which city?", "budget.md", "Find a hotel")
    assert wrapped() == []
    gate.open()
    screen = tmux.shows(PANE, "done: Write plan.md → Bye.")
    assert re.findall(rf"{job['id']} +opencode +(\w+)", screen) == ["done"]
    assert screen.count("Jobs\n") == 1
    assert "Ctrl-C leaves." in screen
    tmux("send-keys", "-t", PANE, "C-c")
    assert "Traceback" not in tmux.shows(PANE, "exit ")
    # Looking collects nothing.
    assert job["id"] in [one["id"] for one in boss.call("context")["jobs"]]


def test_watch_sees_a_limit_come_and_go_with_no_other_command(acm, project):
    chat = ClaudeChat(project, [{"user": "Find a hotel"}], "limit")
    in_terminal(acm, "watch")
    tmux.shows(PANE, "claude 5h 100%")
    chat.add([{"user": "Go on", "at": time.time()}])
    until(lambda: "100%" not in tmux.screen(PANE))
    assert "Ctrl-C leaves." in tmux.screen(PANE)


def test_watch_fits_a_short_terminal_and_a_long_path(acm, standin, tmp_path):
    acm = acm.using(cwd=make_repo(tmp_path / ("a-long-folder-name-" * 5)))
    boss = Boss(acm)
    for number in range(10):
        boss.call("note_add", text=f"Fact {number}")
    in_terminal(acm, "watch", rows=8)
    tmux.shows(PANE, "Fact")
    assert wrapped() == []
    assert tmux("capture-pane", "-p", "-t", PANE).startswith("Project:")


def test_watch_on_a_short_terminal_keeps_the_newest_of_the_timeline(acm, boss):
    for number in range(8):
        boss.call("note_add", text=f"Fact {number}")
    in_terminal(acm, "watch", rows=8)
    assert "Fact 7" in tmux.shows(PANE, "Fact")


def test_watch_job_follows_one_job_to_its_end(acm, bustle):
    job, gate = bustle
    in_terminal(acm, "watch", job["id"])
    screen = tmux.shows(PANE, "edited plan.md", "$ make check  (exit 2)", "Comparing the")
    assert "exit 0" not in screen
    assert "Which city?" not in screen
    gate.open()
    screen = tmux.shows(PANE, "Bye.", f"{job['id']}: done", "exit 0")
    assert screen.count("edited plan.md") == 1


def test_watch_job_replays_one_that_has_ended_and_refuses_an_unknown_one(acm, boss, standin):
    standin("codex", do.say("Half \x1b[31mway."), do.stderr("out of cheese"), do.exit(1))
    shown = acm("watch", boss.run("codex")["id"])
    for part in ("way.", "failed", "out of cheese"):
        assert part in shown
    assert "\x1b" not in shown
    assert "j_none" in acm.run("watch", "j_none", code=1).stderr


def test_watch_ends_quietly_when_its_pipe_closes(acm, boss):
    boss.call("note_add", text="First")
    watcher = acm.start("watch")
    assert b"Project" in watcher.stdout.readline()
    watcher.stdout.close()
    boss.call("note_add", text="Second")
    watcher.wait(20)
    assert watcher.stderr.read() == b""


def test_the_timeline_has_corrections_and_retractions_but_no_ended_note(acm):
    first = acm.json("note", "The port is 3000")["id"]
    acm("note", "The port is 8080", "--supersedes", first)
    lunch = acm.json("note", "Lunch is at noon")["id"]
    acm("mark", lunch, "retracted")
    acm("note", "Pack light")
    assert re.findall(r"just now +you +(.*)", acm()) == [
        "corrected a note to: The port is 8080",
        f"retracted the note {lunch}",
        "noted: Pack light",
    ]
