"""Waiting for jobs, replying, cancelling, the queue, and what a worker may not do."""

import json
import os
import shlex

import pytest

from support import standin as do
from support.chats import ClaudeChat
from support.jobs import Boss, Gate, nothing_left, runs_acm
from support.repos import make_repo
from support.sandbox import process, until
from support.store import sql


@pytest.fixture
def boss(acm):
    return Boss(acm)


def states(acm):
    return [job["state"] for job in acm.json("status")["jobs"]]


def tasks(count, to="codex"):
    return [{"to": to, "task": f"Part {number}."} for number in range(count)]


# Waiting


@pytest.mark.parametrize("seconds", [0, 0.3])
def test_a_wait_that_runs_out_says_how_to_go_on(boss, standin, seconds):
    gate = Gate()
    standin("codex", gate.step, do.say("Written."))
    result = boss.call("delegate", summary="Plan", tasks=tasks(1), seconds=seconds)
    assert result["jobs"][0]["state"] in ("queued", "running")
    assert "delegate_wait" in result["next"]
    gate.open()
    result = boss.call("delegate_wait")
    assert [(job["state"], job["result"]) for job in result["jobs"]] == [("done", "Written.")]
    assert "next" not in result


def test_a_wait_sends_progress(boss, standin):
    gate = Gate()
    standin("codex", do.command("make plan"), gate.step)
    call = boss.begin("delegate", summary="Plan", tasks=tasks(1))
    until(lambda: "make plan" in json.dumps(boss.notifications) and len(boss.notifications) > 1)
    gate.open()
    assert boss.finish(call)["jobs"][0]["state"] == "done"
    assert {note["method"] for note in boss.notifications} == {"notifications/progress"}
    progress = [note["params"]["progress"] for note in boss.notifications]
    assert progress == sorted(set(progress))


@pytest.mark.parametrize(
    ("step", "state"),
    [
        (do.say("QUESTION: Which?"), "blocked"),
        (do.replay("denied"), "needs_approval"),
        (do.replay("limit"), "limited"),
        (do.exit(3), "failed"),
    ],
)
def test_a_wait_returns_when_one_job_needs_attention_and_only_once_for_it(
    boss, standin, step, state
):
    gate = Gate()
    standin("codex", step)
    standin("claude", gate.step, do.sleep(0.3))
    first, slow = boss.delegate(*tasks(1), *tasks(1, "claude"))
    assert first["state"] == state
    assert slow["state"] in ("queued", "running")
    call = boss.begin("delegate_wait")
    gate.open()
    assert boss.finish(call)["jobs"][-1]["state"] == "done"


def test_a_cancelled_call_leaves_its_job_running_and_context_delivers_the_result_once(
    boss, connect, standin
):
    gate = Gate()
    worker = standin("codex", gate.step, do.say("Written."))
    call = boss.begin("delegate", summary="Plan", tasks=tasks(1))
    worker.started()
    boss.cancel(call)
    (job,) = boss.call("context")["jobs"]
    assert job["state"] == "running"
    gate.open()
    until(lambda: boss.status(job)["state"] == "done")
    assert "Written." not in json.dumps(connect("gemini").call("context")["jobs"])
    assert [(job["state"], job["result"]) for job in boss.call("context")["jobs"]] == [
        ("done", "Written.")
    ]
    assert "jobs" not in boss.call("context")


def test_a_wait_repeats_nothing_that_the_caller_has(boss, standin):
    gate = Gate()
    standin("codex", do.say("QUESTION: Which city?"))
    standin("claude", gate.step, do.say("Packed."))
    asking, slow = boss.delegate(*tasks(1), *tasks(1, "claude"))
    boss.call("delegate_wait", seconds=0)
    assert [words for words in ("Which city", "Plan the trip") if words in boss.text] == []
    gate.open()
    first, second = boss.call("delegate_wait")["jobs"]
    assert first == {"id": asking["id"], "agent": "codex", "state": "blocked"}
    assert second["result"] == "Packed."
    boss.control(asking, "cancel")
    again = boss.call("delegate_wait")
    assert [set(job) for job in again["jobs"]] == [{"id", "agent", "state"}] * 2
    assert "Nothing is new" in again["next"]
    assert boss.call("read", id=slow["id"])["text"] == "Packed."


def test_a_wait_covers_only_the_calling_chats_jobs(boss, acm, standin):
    standin("codex", Gate().step)
    boss.start("codex")
    assert "jobs" not in Boss(acm).call("delegate_wait")


def test_a_chat_that_continues_the_caller_gets_its_jobs(boss, acm, standin, project):
    standin("codex", do.say("QUESTION: Which?"))
    ClaudeChat(
        project, [{"user": "Plan the trip", "assistant": "Delegated."}], "limit", id=boss.chat
    )
    job, heir = boss.run("codex"), Boss(acm, "codex")
    heir.call("resume", chat=boss.chat)
    assert [one["id"] for one in heir.call("delegate_wait")["jobs"]] == [job["id"]]


def test_the_commands(acm, standin):
    gate = Gate()
    worker = standin("codex", gate.step, do.say("QUESTION: Which city?")).then(
        do.say("Kyoto it is.")
    )
    (job,) = acm.json(
        "delegate", "codex", "Write plan.md", "--seconds", "0", "--done-when", "It has days"
    )["jobs"]
    gate.open()
    assert "Which city?" in acm("wait")
    assert "Kyoto it is." in acm("job", job["id"], "reply", "Kyoto")
    assert "It has days" in worker.runs[0].stdin
    assert "j_none" in acm.run("job", "j_none", "cancel", code=1).stderr
    acm.run("job", job["id"], "pause", code=2)


# Replying and cancelling


def test_what_cannot_be_done_to_a_job_is_refused(boss, acm, standin, tmp_path):
    standin("codex", Gate().step)
    running, never_started = boss.start("codex"), boss.run("claude")
    assert "text" in boss.error("job", id=running["id"], action="reply")["message"]
    assert "still" in boss.error("job", id=running["id"], action="merge")["message"]
    assert (
        "no chat"
        in boss.error("job", id=never_started["id"], action="reply", text="Again")["message"]
    )
    assert "no worktree" in boss.error("job", id=never_started["id"], action="merge")["message"]
    elsewhere = Boss(acm.using(cwd=make_repo(tmp_path / "other")))
    assert elsewhere.error("job", id=running["id"], action="cancel")["error"] == "not_found"


@pytest.mark.parametrize("sample", ["denied", "limit"])
def test_a_reply_leaves_the_earlier_trouble_behind(boss, standin, sample):
    standin("codex", do.replay(sample)).then(do.edit("plan.md"), do.say("Written."))
    job = boss.control(boss.run("codex"), "reply", "Go on")
    assert job["state"] == "done"
    assert job.keys() & {"denied", "error", "resets", "next", "flags"} == set()
    assert "limited" not in boss.call("context")


def test_two_replies_at_once_are_both_heard_once(boss, acm, standin):
    gate = Gate()
    worker = standin("codex", do.say("QUESTION: Which?")).then(gate.step, do.say("Both."))
    job, clients = boss.run("codex"), {"Kyoto": boss, "Nara": Boss(acm)}
    calls = {
        client: client.begin("job", id=job["id"], action="reply", text=city, seconds=0)
        for city, client in clients.items()
    }
    for client, call in calls.items():
        client.finish(call)
    gate.open()
    until(lambda: boss.status(job)["state"] == "done")
    heard = "".join(run.stdin for run in worker.runs)
    assert [heard.count(city) for city in clients] == [1, 1]


@pytest.mark.parametrize("stubborn", [[], [do.ignore_sigterm()]], ids=["willing", "stubborn"])
def test_cancel_ends_the_whole_process_tree(boss, standin, sandbox, stubborn):
    orphan = do.run("sleep 600 > /dev/null 2>&1 & echo $!")
    steps = [
        do.edit("plan.md"),
        do.say("Half way."),
        do.grandchild(),
        do.grandchild(detached=True),
        orphan,
    ]
    worker = standin("codex", *stubborn, *steps, do.sleep(600))
    job = boss.start("codex")
    until(lambda: worker.started().ran)
    run = worker.runs[0]
    pids = [run.pid, *run.grandchildren, int(run.ran[0]["output"])]
    assert all(map(process, pids))
    job = boss.control(job, "cancel")
    assert (job["state"], job["files"], job["result"]) == ("cancelled", ["plan.md"], "Half way.")
    assert not any(map(process, pids))
    nothing_left(sandbox)


def test_cancel_ends_a_blocked_job_and_leaves_a_finished_one(boss, standin):
    standin("codex", do.say("QUESTION: Which?")).then(do.say("Written."))
    assert boss.control(boss.run("codex"), "cancel")["state"] == "cancelled"
    assert [job["state"] for job in boss.call("context")["jobs"]] == ["cancelled"]
    assert boss.control(boss.run("codex"), "cancel")["state"] == "done"


# The queue


def test_twenty_jobs_at_once_run_four_at_a_time(boss, acm, standin, sandbox):
    gate, worker = Gate(), standin("codex")
    for number in range(20):
        worker.then(
            gate.step, do.edit(f"{number}.md"), do.say(f"Wrote {number}."), when=f"Part {number}."
        )
    boss.delegate(*tasks(20), seconds=0)
    worker.started(4)
    until(lambda: sum(" supervise " in one.command for one in sandbox.processes()) == 20)
    assert states(acm) == ["running"] * 4 + ["queued"] * 16
    gate.open()
    jobs = boss.call("delegate_wait")["jobs"]
    assert len(boss.text.encode()) <= 16_000
    assert [(job["state"], job["result"], job["files"]) for job in jobs] == [
        ("done", f"Wrote {number}.", [f"{number}.md"]) for number in range(20)
    ]
    assert len({run.chat for run in worker.runs}) == len(worker.runs) == 20
    spans = sql(sandbox.state, "SELECT started, finished FROM jobs")
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 4
    nothing_left(sandbox)


def test_a_blocked_job_takes_no_slot_and_a_queued_one_can_be_cancelled(boss, acm, standin):
    acm("config", "max_jobs", "1")
    gate = Gate()
    worker = standin("codex", do.say("QUESTION: Which?")).then(gate.step)
    boss.run("codex")
    _, second, third = boss.delegate(*tasks(3), seconds=0)
    worker.started(2)
    assert states(acm) == ["blocked", "running", "queued", "queued"]
    assert boss.control(second, "cancel")["state"] == "cancelled"
    gate.open()
    boss.ended(third)
    assert states(acm) == ["blocked", "done", "cancelled", "done"]
    assert not any("Task\nPart 1." in run.stdin for run in worker.runs)


# What a worker may do


def refusals(worker):
    return [(ran["exit"], "not_allowed" in ran["output"]) for ran in worker.runs[0].ran]


@pytest.mark.parametrize("bare", [False, True], ids=["own environment", "cleared environment"])
def test_a_worker_is_kept_to_its_job(boss, acm, standin, tmp_path, bare):
    other = make_repo(tmp_path / "other")
    forbidden = [
        ("delegate", "claude", "Again"),
        ("job", "j_any", "cancel"),
        ("note", "Everywhere", "--scope", "global"),
        ("note", "Elsewhere", "--repo", str(other)),
        ("context", "--repo", str(other)),
        ("config", "max_depth", "4"),
    ]
    second = standin("claude")
    worker = standin(
        "codex",
        *(runs_acm(acm, *args, bare=bare) for args in [*forbidden, ("note", "Rain is due")]),
    )
    assert boss.run("codex")["state"] == "done"
    assert refusals(worker) == [(1, True)] * len(forbidden) + [(0, False)]
    assert second.runs == []
    assert [(note["text"], note["by"]) for note in boss.call("context")["notes"]] == [
        ("Rain is due", "codex")
    ]


def test_a_worker_cannot_delegate_through_another_store_or_from_the_background(
    boss, acm, standin, tmp_path
):
    again = shlex.join(acm.argv("--json", "delegate", "claude", "Again"))
    said, ended = tmp_path / "said", tmp_path / "ended"
    second = standin("claude")
    worker = standin(
        "codex",
        do.run(f"{again} --home {tmp_path}/store", bare=True),
        do.run(f"{again} --profile other", bare=True),
        do.run(f"(sleep 0.1; {again}; touch {ended}) > {said} 2>&1 &", bare=True),
        do.wait_for(ended),
    )
    boss.run("codex")
    assert refusals(worker)[:2] == [(1, True)] * 2
    assert "not_allowed" in said.read_text()
    assert second.runs == []


def test_a_cleared_environment_still_leads_to_the_jobs_own_store(acm, standin, tmp_path, state):
    boss = Boss(acm.using(env={"ACM_HOME": tmp_path / "store"}))
    standin("codex", runs_acm(acm, "note", "Rain is due", bare=True))
    boss.run("codex")
    assert [note["text"] for note in boss.call("context").get("notes", ())] == ["Rain is due"]
    assert not state.exists()


def test_max_depth_lets_workers_delegate_just_so_far(boss, acm, standin):
    acm("config", "max_depth", "2")
    acm("config", "max_jobs", "1")
    worker = standin("codex", runs_acm(acm, "delegate", "codex", "Again", bare=True))
    assert boss.run("codex")["state"] == "done"
    outer, inner = worker.runs
    assert json.loads(outer.ran[0]["output"])["jobs"][0]["state"] == "done"
    assert "not_allowed" in inner.ran[0]["output"]


def test_an_inner_worker_keeps_a_path_that_leads_into_the_outer_job(acm, standin):
    acm("config", "max_depth", "2")
    worker = standin("codex")
    outer = acm.json("delegate", "codex", "Plan it")["jobs"][0]["id"]
    path = f"/worktrees/{outer}/.venv/bin:{os.environ['PATH']}"
    acm.using(env={"ACM_JOB": outer, "PATH": path})("delegate", "codex", "Again")
    assert worker.runs[1].env.get("PATH") == path


def test_a_worker_takes_over_its_callers_holds_but_nobody_elses(boss, acm, connect, standin):
    boss.call("context", hold=["plan.md"])
    connect("gemini").call("context", hold=["packing.md"])
    worker = standin(
        "codex", *(runs_acm(acm, "context", "--hold", path) for path in ("plan.md", "packing.md"))
    )
    job = boss.run("codex")
    taken, refused = (json.loads(ran["output"]) for ran in worker.runs[0].ran)
    assert "busy" not in taken
    assert {hold["path"]: hold.get("job") for hold in taken["held"]} == {
        "plan.md": job["id"],
        "packing.md": None,
    }
    assert [hold["agent"] for hold in refused["busy"]] == ["gemini"]
    assert not any("job" in hold for hold in acm.json("status")["held"])


def test_a_worker_can_neither_close_nor_leave_its_callers_thread(boss, acm, standin):
    thread = boss.call("context", thread="Trains")["thread"]
    worker = standin(
        "codex", runs_acm(acm, "context", "--thread", "Hotels"), runs_acm(acm, "context", "--done")
    )
    boss.run("codex")
    leaving, closing = worker.runs[0].ran
    assert leaving["exit"] == 1 and "thread" in leaving["output"]
    assert json.loads(closing["output"])["thread"] == thread
    assert "done" not in [entry["kind"] for entry in boss.call("context", full=True)["timeline"]]
    assert [one["name"] for one in acm.json("context")["open_threads"]] == ["Trains"]


def test_a_job_whose_stored_task_has_an_unknown_key_still_shows(boss, standin, state):
    standin("codex", do.say("Written."))
    job = boss.run("codex")
    ((task,),) = sql(state, "SELECT task FROM jobs")
    sql(state, "UPDATE jobs SET task = ?", json.dumps(json.loads(task) | {"of_a_later_version": 1}))
    assert boss.status(job)["state"] == "done"
    assert boss.call("read", id=job["id"])["id"] == job["id"]
