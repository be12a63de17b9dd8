"""Whatever is killed, a job ends in a true state.

It keeps its partial work, and leaves no process or hold behind.
"""

import os
import signal
import sqlite3
from contextlib import closing

import pytest

from support import standin as do
from support.jobs import WORKERS, Boss, Gate, all_gone, nothing_left, runs_acm
from support.sandbox import process, until
from support.store import sql


@pytest.fixture
def boss(acm):
    return Boss(acm)


@pytest.fixture
def busy(boss, acm, standin):
    """A job half way through, with a hold and two grandchildren; and its worker's run."""
    steps = [
        runs_acm(acm, "context", "--hold", "plan.md"),
        do.edit("plan.md"),
        do.grandchild(),
        do.grandchild(True),
    ]
    worker = standin("codex", *steps, do.say("Half way."), do.sleep(600)).then(do.say("Finished."))
    job = boss.start("codex")
    until(lambda: boss.status(job).get("doing") == "Half way.")
    assert [hold["path"] for hold in acm.json("status")["held"]] == ["plan.md"]
    return job, worker.runs[0]


def supervisor_of(sandbox, job):
    return until(
        lambda: [
            one.pid for one in sandbox.processes() if f" supervise {job['id']} " in one.command
        ]
    )[0]


@pytest.mark.parametrize(
    ("victim", "how", "said"),
    [
        ("pid", signal.SIGKILL, "signal 9"),
        ("ppid", signal.SIGKILL, "supervisor"),
        ("ppid", signal.SIGTERM, "supervisor"),
    ],
    ids=["killed worker", "killed supervisor", "stopped supervisor"],
)
def test_a_killed_job_fails_cleanly_and_can_go_on(boss, acm, sandbox, busy, victim, how, said):
    job, run = busy
    os.kill(getattr(run, victim), how)
    all_gone(run.pid, *run.grandchildren)  # with no call to acm
    nothing_left(sandbox)
    job = boss.ended(job)
    assert (job["state"], job["result"]) == ("failed", "Half way.")
    assert said in job["error"]
    assert "reply" in job["next"]
    assert "held" not in acm.json("status")
    assert boss.timeline()[-1].startswith("failed")
    after = boss.control(job, "reply", "Go on")
    assert (after["state"], after["result"], after["chat"]) == ("done", "Finished.", run.chat)
    assert job.get("files") == after.get("files") == ["plan.md"]


def test_with_every_process_of_a_job_killed_the_next_call_ends_it(boss, acm, sandbox, busy):
    job, _ = busy
    everything = [one.pid for one in sandbox.processes() if one.parent != os.getpid()]
    for how in (signal.SIGSTOP, signal.SIGKILL):
        for pid in everything:
            os.kill(pid, how)
    all_gone(*everything)
    assert boss.status(job)["state"] == "failed"
    assert "held" not in acm.json("status")


@pytest.mark.parametrize("agent", WORKERS)
def test_a_crash_is_reported_in_the_agents_own_words(boss, standin, agent):
    standin(
        agent,
        do.edit("plan.md"),
        do.say("Half way."),
        do.stderr("panic: out of cheese"),
        do.exit(101),
    )
    job = boss.run(agent)
    assert (job["state"], job["result"], job["files"]) == ("failed", "Half way.", ["plan.md"])
    assert "101" in job["error"]
    assert "out of cheese" in job["error"]


def test_a_finished_job_leaves_none_of_its_processes(boss, standin, sandbox):
    worker = standin(
        "opencode", do.grandchild(), do.grandchild(detached=True), do.say("Started a server.")
    )
    assert boss.run("opencode")["state"] == "done"
    assert not any(map(process, worker.runs[0].grandchildren))
    nothing_left(sandbox)


@pytest.mark.parametrize("agent", ["claude", "opencode"])
def test_a_job_outlives_its_caller_and_a_new_server_collects_it(acm, standin, agent):
    gate = Gate()
    first = Boss(acm.using(launcher=None), agent)  # a fork leaves the detaching to the launcher
    worker = standin("codex", gate.step, do.edit("plan.md"))
    job = first.start("codex")
    supervisor = worker.started().ppid
    assert process(supervisor).parent != first.process.pid
    assert os.getsid(supervisor) != os.getsid(first.process.pid)
    first.discard()
    gate.open()
    (after,) = Boss(acm, agent, first.chat).call("delegate_wait")["jobs"]
    assert (after["id"], after["state"], after["files"]) == (job["id"], "done", ["plan.md"])


def test_the_time_limit_holds_with_no_caller_left(boss, standin, sandbox):
    worker = standin("codex", do.sleep(600))
    job = boss.start("codex", minutes=0.04)
    boss.discard()
    all_gone(worker.started().pid)
    nothing_left(sandbox)
    assert boss.status(job)["state"] == "needs_approval"


def test_dead_supervisors_do_not_hold_up_the_queue(boss, acm, standin, sandbox, state):
    acm("config", "max_jobs", "1")
    worker = standin("codex", Gate().step).then(do.say("Written."))
    jobs = boss.delegate(*[{"to": "codex", "task": "Go"}] * 3, seconds=0)
    worker.started()
    until(lambda: sql(state, "SELECT count(*) FROM jobs WHERE claimed = turn") == [(3,)])
    for job in (jobs[1], jobs[0]):
        os.kill(supervisor_of(sandbox, job), signal.SIGKILL)
    worker.started(2)
    until(lambda: boss.status(jobs[2])["state"] == "done")
    assert [boss.status(job)["state"] for job in jobs] == ["failed", "failed", "done"]


@pytest.mark.parametrize(
    "script", [b"#!/bin/sh\nexit 2\n", b"#!/no/such/node\n", b"\0\1"], ids=["deaf", "node", "junk"]
)
def test_a_program_that_never_reads_its_brief(boss, sandbox, script):
    (sandbox.bin / "codex").write_bytes(script)
    (sandbox.bin / "codex").chmod(0o755)
    job = boss.run("codex", "x " * 99_000)
    assert job["state"] == "failed"
    assert "codex" in job["error"].lower()
    nothing_left(sandbox)


def test_a_flood_of_output_does_not_stall_a_job(boss, standin):
    flood = [do.stderr("warning\n" * 20_000), do.command("cat big", "x" * 3_000_000)]
    standin("codex", *flood, do.say("Written."))
    job = boss.run("codex")
    assert (job["state"], job["result"]) == ("done", "Written.")


def test_a_store_that_is_busy_as_a_job_ends_loses_nothing(boss, standin, state):
    gate = Gate()
    worker = standin("codex", gate.step, do.edit("plan.md"), do.say("Written."))
    job = boss.start("codex")
    until(lambda: boss.status(job).get("chat"))
    with closing(sqlite3.connect(state / "memory.sqlite3", timeout=20)) as db:
        db.execute("BEGIN IMMEDIATE")
        gate.open()
        until(lambda: "Written." in (state / "jobs" / f"{job['id']}.log").read_text())
        all_gone(worker.runs[0].pid)
    job = boss.ended(job)
    assert (job["state"], job["files"]) == ("done", ["plan.md"])
