"""Jobs in panes: against a fake herdr, and in a real tmux."""

import json
import re
import subprocess

import pytest

from support import standin as do
from support.jobs import Boss, Gate, all_gone, runs_acm
from support.repos import make_repo
from support.sandbox import until
from support.tmux import Tmux


@pytest.fixture
def boss(acm):
    return Boss(acm)


class InHerdr:
    attach = "herdr session attach acm"

    def __init__(self, herdr):
        self.herdr, self.shows, self.type, self.screen = (
            herdr,
            herdr.shows,
            herdr.type,
            herdr.screen,
        )

    def panes(self):
        """Return the jobs' panes. Each workspace has a plain shell too."""
        panes = [pane for pane in self.herdr.panes() if "-j_" in pane["label"]]
        return [(pane["pane_id"], pane["label"], pane["agent_status"]) for pane in panes]

    def close(self, pane):
        subprocess.run(["herdr", "--session", "acm", "pane", "close", pane], check=True)


class InTmux(Tmux):
    attach = "tmux -L acm attach"

    def panes(self):
        rows = self(
            "list-panes", "-s", "-t", "=acm", "-F", "#{pane_id}|#{window_name}|#{@acm_state}"
        )
        return [row.split("|") for row in rows.splitlines()]

    def type(self, pane, line):
        self("send-keys", "-t", pane, "-l", line + "\r")

    def close(self, pane):
        self("kill-pane", "-t", pane)


@pytest.fixture(params=["herdr", "tmux"])
def session(request, acm):
    """The session acm, in either program."""
    if request.param == "herdr":
        return InHerdr(request.getfixturevalue("herdr"))
    acm("config", "panes", "tmux")
    return InTmux("acm")


def pane_of(session, job, state):
    """Wait until the job's pane has reported this state."""
    return until(
        lambda: [
            pane for pane, label, now in session.panes() if job["id"] in label and now == state
        ]
    )[0]


def test_a_pane_shows_the_workers_progress_and_reports_its_state(boss, session, standin):
    gate = Gate()
    steps = [
        do.say("Looking at 京都.\x1b[2J\x1b]0;x\x07"),
        do.command("make check", "no", 2),
        do.edit("plan.md"),
    ]
    standin("codex", *steps, gate.step, do.say("Written."))
    job = boss.start("codex")
    pane = pane_of(session, job, "working")
    session.shows(pane, "edited plan.md")
    assert boss.status(job)["pane"] == session.attach
    gate.open()
    job = boss.ended(job)
    assert (job["state"], job["files"], job.get("warnings")) == ("done", ["plan.md"], None)
    pane_of(session, job, "idle")
    screen = session.screen(pane)
    assert re.search(
        r"(?s)Plan the trip.*Looking at 京都.*\$ make check +\(exit 2\).*Written.*: done", screen
    )
    assert '"type"' not in screen


def test_a_question_is_answered_in_the_pane(boss, session, standin):
    worker = standin("claude", do.say("QUESTION: Which city?")).then(do.say("Kyoto it is."))
    job = boss.run("claude")
    pane = pane_of(session, job, "blocked")
    session.shows(pane, "Which city?")
    session.shows(pane, "Your answer:")
    session.type(pane, "京都, 'please' $HOME")
    assert "京都, 'please' $HOME" in worker.started(2).stdin
    until(lambda: boss.status(job)["state"] == "done")
    session.shows(pane, "Kyoto it is.")
    assert [job["result"] for job in boss.call("context")["jobs"]] == ["Kyoto it is."]


def test_keys_pressed_before_a_question_do_not_answer_it(boss, session, standin):
    gate = Gate()
    worker = standin("claude", do.say("Working."), gate.step, do.say("QUESTION: Delete it?")).then(
        do.say("Kept.")
    )
    job = boss.start("claude")
    pane = pane_of(session, job, "working")
    session.shows(pane, "Working.")
    session.type(pane, "stray keys")
    session.shows(pane, "stray keys")
    gate.open()
    session.shows(pane, "Your answer:")
    session.type(pane, "Keep it")
    assert "stray keys" not in worker.started(2).stdin


def test_a_reply_from_the_caller_ends_the_panes_own_wait(boss, session, standin):
    worker = standin("codex", do.say("QUESTION: Which city?")).then(do.say("Kyoto it is."))
    job = boss.run("codex")
    pane_of(session, job, "blocked")
    assert boss.control(job, "reply", "Kyoto")["state"] == "done"
    all_gone(*(run.ppid for run in worker.runs))
    assert {state for _, _, state in session.panes()} == {"idle"}


def test_jobs_started_together_get_a_pane_each(boss, session, standin):
    standin("codex", do.say("Written."))
    jobs = boss.delegate(*[{"to": "codex", "task": "Go"}] * 3)
    assert [(job["state"], job.get("warnings")) for job in jobs] == [("done", None)] * 3
    assert len({pane_of(session, job, "idle") for job in jobs}) == len(session.panes()) == 3


def test_each_worker_gets_its_own_callers_environment_and_no_others(acm, session, standin, sandbox):
    worker = standin("codex", runs_acm(acm, "delegate", "codex", "Again", bare=True))
    for name in ("FIRST_KEY", "SECOND_KEY"):
        job = Boss(acm.using(env={name: "sesame"})).run("codex")
        assert "sesame" not in session.screen(pane_of(session, job, "idle"))
    assert [
        [name for name in run.env if re.search("_KEY|^HERDR|^TMUX(_PANE)?$", name)]
        for run in worker.runs
    ] == [
        ["FIRST_KEY"],
        ["SECOND_KEY"],
    ]
    assert all("not_allowed" in run.ran[0]["output"] for run in worker.runs)
    assert [
        path
        for path in sandbox.state.rglob("*")
        if path.is_file() and b"sesame" in path.read_bytes()
    ] == []


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_closing_the_pane_or_cancelling_ends_the_job(boss, session, standin, ending):
    worker = standin("codex", do.grandchild(detached=True), do.say("Half way."), Gate().step)
    job = boss.start("codex")
    pane = pane_of(session, job, "working")
    session.shows(pane, "Half way.")
    if ending == "failed":
        session.close(pane)
        job = boss.ended(job)
    else:
        job = boss.control(job, "cancel")
    run = worker.runs[0]
    assert (job["state"], job["result"]) == (ending, "Half way.")
    all_gone(run.pid, run.ppid, *run.grandchildren)


def test_odd_folder_names_survive_the_panes_shell(acm, session, standin, tmp_path):
    folder = make_repo(tmp_path / "it's #1 $HOME 京都;")
    standin("codex", do.edit("plan.md"))
    odd = acm.using(cwd=folder, flags=("--home", tmp_path / "a 'store' #{x};"))
    odd("config", "panes", session.attach.split()[0])
    job = Boss(odd).run("codex")
    assert (job["state"], job["files"], job.get("pane")) == ("done", ["plan.md"], session.attach)


def test_herdr_is_asked_as_its_documentation_says(boss, herdr, standin, project):
    standin("codex")
    boss.run("codex", "A private task")
    _shell, pane = herdr.panes("acm")
    assert pane["cwd"] == str(project)
    assert herdr.states(pane["pane_id"])[:2] == ["working", "idle"]
    assert all("--no-focus" in call for call in herdr.calls("workspace create"))
    assert "private task" not in json.dumps(herdr.calls())
    assert herdr.panes("default") == []


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("--version", "garbage"),
        ("pane list", "protocol_mismatch"),
        ("workspace create", "garbage"),
        ("tab create", "garbage"),
        ("pane run", "pane_not_found"),
    ],
)
def test_trouble_with_herdr_falls_back_to_the_background_and_says_so(
    boss, herdr, standin, command, fault
):
    herdr.fail(command, fault)
    worker = standin("codex", do.edit("plan.md"))
    job = boss.run("codex")
    assert (job["state"], job["files"], job.get("pane"), len(worker.runs)) == (
        "done",
        ["plan.md"],
        None,
        1,
    )
    assert re.search("background.*herdr", job["warnings"][0])


def test_each_project_has_one_workspace_in_herdr(boss, acm, herdr, standin, tmp_path):
    standin("codex")
    namesake = Boss(acm.using(cwd=make_repo(tmp_path / "trip")))
    ours = boss.delegate(*[{"to": "codex", "task": "Go"}] * 2)
    theirs = namesake.run("codex")
    ours.append(boss.run("codex", worktree=True))
    places = {pane["label"].removeprefix("codex-"): pane["workspace_id"] for pane in herdr.panes()}
    assert [places[job["id"]] for job in [*ours, theirs]] == ["w1", "w1", "w1", "w2"]
    assert [call[call.index("--label") + 1] for call in herdr.calls("workspace create")] == [
        "trip",
        "trip",
    ]


@pytest.mark.parametrize(
    ("version", "is_too_old"),
    [("0.7.5", True), ("0.8.1", True), ("0.8.2", False), ("0.10.0", False)],
)
def test_doctor_and_delegate_agree_on_which_herdr_is_too_old(
    boss, acm, herdr, standin, version, is_too_old
):
    herdr.claim_version(version)
    standin("codex")
    checks = acm.json("doctor", code=None)["checks"]
    (check,) = [check for check in checks if check["subject"] == "herdr"]
    warnings = "".join(boss.run("codex").get("warnings", ()))
    assert [("0.8.2 or later" in said) for said in (check["text"], warnings)] == [is_too_old] * 2
    assert check["state"] == ("note" if is_too_old else "ok")


def test_a_job_that_needs_approval_is_opened_from_its_pane(boss, session, standin, project):
    went_on = {"user": "Try again", "assistant": "Pushed."}
    worker = standin("codex", do.transcript({"assistant": "Denied."}), do.replay("denied"))
    worker.then(do.exit(0)).then(do.write("plan.md"), do.transcript({"user": "Go"}, went_on))
    job = boss.run("codex")
    pane = pane_of(session, job, "blocked")
    for opened in (1, 2):  # the first time, the user only looks
        until(lambda count=opened: session.screen(pane).count("Press Enter to open") == count)
        assert (len(worker.runs), boss.status(job)["state"]) == (opened, "needs_approval")
        session.type(pane, "")
    run = worker.started(3)
    assert run.argv == ["resume", job["chat"], "-c", "approvals_reviewer=user"]
    assert run.cwd == str(project)
    assert "ACM_JOB" not in run.env
    until(lambda: boss.status(job)["state"] == "done")
    job = boss.ended(job)
    assert (job["result"], job["files"], job.get("denied")) == ("Pushed.", ["plan.md"], None)
    all_gone(run.ppid)


def test_the_offer_ends_when_the_job_is_dealt_with_elsewhere(boss, session, standin):
    worker = standin("codex", do.replay("denied"))
    job = boss.run("codex")
    session.shows(pane_of(session, job, "blocked"), "Press Enter")
    boss.control(job, "cancel")
    all_gone(worker.runs[0].ppid)
    assert len(worker.runs) == 1


def test_a_state_that_herdr_refuses_does_not_stop_the_job(boss, herdr, standin):
    herdr.fail("pane report-agent")
    standin("codex")
    assert boss.run("codex")["state"] == "done"
    assert herdr.calls("pane report-agent")


def test_a_missing_tmux_falls_back_to_the_background_and_says_so(boss, acm, standin, sandbox):
    acm("config", "panes", "tmux")
    (sandbox.bin / "tmux").unlink()
    standin("codex")
    job = boss.run("codex")
    assert job["state"] == "done"
    assert re.search("background.*tmux", job["warnings"][0])


def test_there_are_no_panes_without_herdr_or_when_they_are_off(boss, acm, standin, request):
    standin("codex")
    assert boss.run("codex").keys() & {"pane", "warnings"} == set()
    assert InTmux("acm").panes() == []
    herdr = request.getfixturevalue("herdr")
    acm("config", "panes", "off")
    assert boss.run("codex").keys() & {"pane", "warnings"} == set()
    assert herdr.calls() == []


def test_a_shell_in_a_new_window_of_acms_tmux_is_not_taken_for_a_worker(
    boss, acm, standin, project
):
    acm("config", "panes", "tmux")
    standin("codex")
    tmux = InTmux("acm")
    assert boss.run("codex")["pane"] == tmux.attach
    # No worker may do this.
    line = f"python3 '{acm.script}' config max_jobs 2; echo exit=$?; sleep 60"
    pane = tmux("new-window", "-P", "-F", "#{pane_id}", "-c", project, line).strip()
    assert "exit=0" in tmux.shows(pane, "exit=")
    assert acm.json("config", "max_jobs")["settings"][0]["value"] == "2"
