"""Seeing jobs: their list, their diffs, the timeline, and what other chats and workers are told."""

import json
import re
import subprocess

import pytest

from support import standin as do
from support.hooks import HookedChat
from support.jobs import Boss, Gate
from support.repos import git, write
from support.sandbox import until

LONG = "".join(f"line {number} of the timetable\n" for number in range(3000))


@pytest.fixture
def boss(acm):
    return Boss(acm)


def ids(result):
    return [job["id"] for job in result.get("jobs", ())]


def test_the_list_has_each_jobs_own_task_and_how_it_stands(boss, acm, standin):
    assert "no jobs" in acm("jobs")
    standin("codex", do.edit("plan.md"), do.command("make", "boom", 2))
    standin("claude", do.command("make"), do.say("Looked."))
    failing, passing = boss.delegate(
        {"to": "codex", "task": "Write the plan", "worktree": True, "verify": "make"},
        {"to": "claude", "task": "Check the dates", "verify": "make"},
    )
    assert acm("jobs").splitlines() == [
        f"{passing['id']}  claude  done  just now  Check the dates",
        "  verified",
        "  It changed nothing.",
        f"{failing['id']}  codex   done  just now  Write the plan",
        "  not verified, waits to be merged",
        "  Its last command failed.",
    ]
    assert re.findall(r"(?m)^j_\w+", acm()) == [passing["id"], failing["id"]]
    listed = acm.json("jobs")["jobs"]
    assert [(job["verified"], job.get("unmerged")) for job in listed] == [
        (False, True),
        (True, None),
    ]
    assert ids(acm.json("jobs", "--limit", 1)) == [failing["id"], passing["id"]]
    boss.control(failing, "merge")
    assert ids(acm.json("jobs", "--limit", 1)) == [passing["id"]]


def test_tasks_that_start_alike_are_named_by_where_they_differ(boss, acm, standin):
    standin("codex")
    preamble = "You are in the timetable service, which is written in Python. " * 3
    boss.delegate(
        *({"to": "codex", "task": f"{preamble}Port {one} now"} for one in ("a.py", "b.py"))
    )
    assert [job["task"] for job in acm.json("jobs")["jobs"]] == [
        "… Port a.py now",
        "… Port b.py now",
    ]
    assert "Port b.py" in acm("log")


def test_open_business_never_drops_out_of_sight(boss, acm, connect, standin):
    worker = standin("codex", do.edit("plan.md")).then(do.say("QUESTION: Which?"))
    worker.then(do.replay("denied")).then(do.exit(1)).then(do.replay("limit")).then(do.say("Fine."))
    unmerged = boss.run("codex", worktree=True)
    troubled = [boss.run("codex") for _ in range(4)]
    idle = boss.run("codex", worktree=True)  # which has nothing to merge
    latest = boss.delegate(*[{"to": "codex", "task": "More"}] * 5)
    assert ids(acm.json()) == ids({"jobs": [unmerged, *troubled, *latest]})
    assert idle["id"] in acm("jobs")
    assert set(ids(connect("gemini").call("context"))) >= set(ids({"jobs": [unmerged, *troubled]}))
    boss.control(unmerged, "merge")
    for job in troubled:
        boss.control(job, "cancel")
    assert ids(acm.json()) == ids({"jobs": latest})


def test_another_chat_is_told_of_each_job_once_until_it_moves_on(boss, connect, standin):
    standin("codex", do.say("QUESTION: Which city?")).then(do.say("Kyoto it is."))
    other = connect("gemini")
    job = boss.run("codex")
    (seen,) = other.call("context")["jobs"]
    assert (seen["task"], seen["question"]) == ("Write plan.md", "Which city?")
    assert "jobs" not in other.call("context")
    boss.control(job, "reply", "Kyoto")
    assert [seen["state"] for seen in other.call("context")["jobs"]] == ["done"]


def test_a_timeline_line_names_the_task_and_the_result_of_its_own_turn(boss, standin):
    standin("codex", do.say("Nine sailings.")).then(do.say("Ten sailings."))
    boss.control(boss.run("codex", "Count the sailings"), "reply", "Again")
    assert [line for line in boss.timeline() if line.startswith("done")] == [
        "done: Count the sailings",
        "done: Count the sailings → Ten sailings.",
    ]


def test_a_worker_is_not_said_to_have_merged_or_cancelled_its_own_job(acm, standin):
    standin("codex", do.edit("plan.md"), do.say("Planned."))
    standin("claude", do.say("Which ferry?"))
    planned, asked = (
        ids(acm.json("delegate", *task))[0]
        for task in (("codex", "Plan", "--worktree"), ("claude", "Book"))
    )
    acm("job", planned, "merge")
    acm("job", asked, "cancel")
    assert re.search(
        r"codex +had its job merged: Plan\n.* claude +had its job cancelled: Book", acm()
    )


def test_a_report_says_how_long_its_way_into_the_chat_lasts(acm, standin):
    standin("claude", do.transcript({"user": "Plan the ferry"}), do.edit("plan.md"))
    (job,) = ids(acm.json("delegate", "claude", "Plan", "--worktree"))
    assert acm("job", job) == acm("read", job)
    assert "(until that worktree is merged)" in acm("job", job)
    acm("job", job, "merge")
    chat = re.search(r"Its chat +`acm read (\S+)`", acm("job", job))[1]
    assert "Plan the ferry" in acm("read", chat)
    assert "until" not in acm("delegate", "claude", "Plan again")


def test_a_limited_job_shows_how_to_go_on_from_its_work_and_its_chat(acm, standin):
    chat = do.transcript({"user": "[acm job j_0123] Plan the ferry"}, ending="limit")
    steps = chat, do.edit("plan.md"), do.replay("limit")
    standin("claude", *steps)
    (job,) = ids(acm.json("delegate", "claude", "Plan", "--worktree"))
    report = acm("job", job)
    assert f"`acm job {job} merge`" in report and f"`acm resume {job} --in AGENT`" in report
    assert "taken only by name" in acm.run("resume", "claude", code=1).stderr
    assert "Plan the ferry" in acm("resume", job[:6])


def test_a_limited_job_whose_chat_was_continued_says_so_and_how_to_close_it(acm, standin, connect):
    chat = do.transcript({"user": "[acm job j_0123] Plan the ferry"}, ending="limit")
    standin("claude", chat, do.replay("limit"))
    (job,) = ids(acm.json("delegate", "claude", "Plan"))
    assert "continued" not in acm("jobs")
    connect("codex").call("resume", chat=job)
    assert "continued in codex" in acm("jobs")
    report = acm("job", job)
    assert "continued in codex" in report and f"`acm job {job} cancel`" in report
    assert "--in AGENT" not in report and "is free" not in report


def test_a_job_that_is_done_cannot_be_cancelled_or_waited_for_by_id(acm, standin):
    standin("codex")
    (job,) = ids(acm.json("delegate", "codex", "Plan"))
    assert "nothing to cancel" in acm("job", job, "cancel")
    assert f"`acm watch {job}`" in acm.run("wait", job, code=2).stderr


def test_removing_acm_names_a_job_that_is_still_at_work(acm, standin, project, home):
    worker = standin("codex", do.sleep(60))
    (job,) = ids(acm.json("delegate", "codex", "Plan", "--seconds", "0"))
    worker.started()
    outside = acm.using(cwd=home)
    assert f"`acm job {job} cancel --repo {project}`" in outside("setup", "codex", "--remove")
    outside("job", job, "cancel", "--repo", project)
    assert job not in outside("setup", "codex", "--remove")


# What a worker is told


def test_a_brief_names_the_other_jobs(boss, acm, standin):
    acm("config", "max_jobs", "1")
    worker = standin("codex")
    boss.call("delegate", summary="Earlier", tasks=[{"to": "codex", "task": "Pack"}])
    ferry, hotel = boss.delegate(*({"to": "codex", "task": one} for one in ("Ferry", "Hotel")))
    assert [re.findall(r"(?m)^- j_.*", run.stdin) for run in worker.runs] == [
        [],
        [f"- {hotel['id']} (codex, queued): Hotel"],
        [f"- {ferry['id']} (codex, done): Ferry"],
    ]


@pytest.mark.parametrize("has_hooks", [True, False])
def test_a_worker_hears_neither_its_notes_twice_nor_of_its_own_job(
    boss, acm, connect, standin, has_hooks
):
    worker = standin("claude", Gate().step)
    acm("setup", "claude")
    acm("note", "Never book a night bus", "--tier", "long")
    job = boss.start("claude")
    run = worker.started()
    acm("note", "The ryokan takes only cash", "--tier", "long")
    as_worker = {"ACM_JOB": job["id"]}
    chat = HookedChat(acm.using(env=as_worker), "claude", run.chat)
    started = chat.told("start") if has_hooks else ""
    client = connect("claude", run.chat, env=as_worker)
    context = client.call("context")
    assert "night bus" in run.stdin
    assert "night bus" not in started + json.dumps(context["notes"])
    assert "only cash" in (started or json.dumps(context["notes"]))
    assert job["id"] not in started + json.dumps([context.get("jobs"), context.get("working")])
    assert "night bus" in json.dumps(client.call("context", full=True)["notes"])
    assert "night bus" in chat.told("start", source="compact")


# Diffs


@pytest.mark.parametrize("worktree", [True, False])
def test_a_diff_has_the_jobs_own_change_as_a_patch(boss, acm, standin, project, worktree):
    write(project / "README.md", "the user's\n")
    write(project / "private.md", "the user's too\n")
    standin("codex", do.run("echo first >> README.md")).then(do.edit("plan.md", "second\n"))
    job = boss.control(boss.run("codex", worktree=worktree), "reply", "More")
    patch = acm("job", job["id"], "diff")
    assert re.findall(r"(?m)^[+-]\w.*", patch) == ["+first", "+second"]
    assert boss.control(job, "diff")["diff"] == patch.strip("\n")
    if worktree:
        boss.control(job, "merge")
        assert acm("job", job["id"], "diff") == patch
    subprocess.run(["git", "apply", "--reverse"], input=patch.encode(), cwd=project, check=True)
    assert (project / "README.md").read_text() == "the user's\n"
    assert "private.md" not in git(project, "log", "--all", "--stat")


@pytest.mark.parametrize("worktree", [True, False])
def test_a_running_job_shows_how_far_it_has_got(boss, standin, worktree):
    standin("codex", do.edit("plan.md", "so far\n"), Gate().step)
    job = boss.start("codex", worktree=worktree)
    until(lambda: "+so far" in boss.control(job, "diff").get("diff", ""))
    assert boss.status(job)["state"] == "running"


def test_a_long_diff_is_whole_for_a_shell_and_comes_in_pages_for_a_model(boss, acm, standin):
    standin("codex", do.edit("times.md", LONG))
    job = boss.run("codex", worktree=True)
    assert acm("job", job["id"], "diff").endswith("+line 2999 of the timetable\n")
    assert "`read`" in boss.call("job", id=job["id"], action="diff")["next"]
    assert len(boss.text.encode()) <= 16_000
    page = {"next": job["id"]}
    while "next" in page:
        page = boss.call("read", id=page["next"])
    assert page["text"].endswith("+line 2999 of the timetable")


def test_forgetting_a_job_takes_the_briefs_that_name_it_but_no_other_jobs_diff(
    boss, acm, standin, state
):
    standin("codex", do.edit("plan.md", "Nara\n"))
    standin("claude", do.say("Looked."))
    tasks = {"to": "codex", "task": "Plan"}, {"to": "claude", "task": "Find the heron"}
    kept, forgotten = boss.delegate(*tasks)
    assert "heron" in (state / f"jobs/{kept['id']}.md").read_text()
    acm("forget", forgotten["id"], "--yes")
    assert [path.name for path in (state / "jobs").iterdir()] == [f"{kept['id']}.diff"]
    assert "+Nara" in acm("job", kept["id"], "diff")


def test_without_a_diff_it_says_what_it_knows(boss, acm, standin, tmp_path):
    standin("codex", do.say("Fine.")).then(do.edit("plan.md"))
    assert "No change" in acm("job", boss.run("codex")["id"], "diff")
    plain = acm.using(cwd=tmp_path)
    assert "changed plan.md" in plain("job", Boss(plain).run("codex")["id"], "diff")
