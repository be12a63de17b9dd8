"""`verified` goes by what a worker ran, and a worker that falls short is sent back once."""

import json
import re
from pathlib import Path

import pytest

from support import standin as do
from support.jobs import Boss, Gate
from support.repos import commit, make_repo

CHECK = "make test"
EDIT = do.edit("plan.md")
PASS = do.command(CHECK, "3 passed")
FAIL = do.command(CHECK, "noise\n" * 900 + "1 failed, 2 passed", 2)


@pytest.fixture
def boss(acm):
    return Boss(acm)


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode", "cursor", "copilot", "pi"])
def test_a_pass_after_the_last_change_is_verified(boss, standin, project, agent):
    worker = standin(agent, EDIT, FAIL, EDIT, PASS, do.say("Written."))
    job = boss.run(agent, verify=CHECK)
    assert (job["state"], job["verified"], job.get("unverified")) == ("done", True, None)
    (run,) = worker.runs
    assert f"run exactly this, in {project}:\n\n```\n{CHECK}\n```" in run.stdin


@pytest.mark.parametrize(
    "afterwards",
    [
        do.command("git status --short && git diff | head"),
        do.command('git add -A && git commit -m "Plan; then rm it"'),
        do.command("git --no-pager diff; git -C . status; git branch; git stash list"),
        do.command("git commit -m \"$(cat <<'EOF'\nPlan\nEOF\n)\""),
        do.edit("../scratch.md"),
    ],
    ids=str,
)
def test_what_changes_none_of_its_files_may_follow(boss, standin, afterwards):
    worker = standin("codex", EDIT, PASS, afterwards)
    assert (boss.run("codex", verify=CHECK)["verified"], len(worker.runs)) == (True, 1)


def test_it_may_first_go_to_its_own_folder(boss, standin, project):
    standin("claude", EDIT, do.command(f"cd '{project}' && {CHECK} 2>&1"))
    assert boss.run("claude", verify=CHECK)["verified"] is True


SHORTFALLS = {
    "a claim": ([EDIT, do.say(f"I ran {CHECK}, and it passed.")], f"was not run: {CHECK}"),
    "a failure": ([EDIT, FAIL], "exited with 2"),
    "a failure after a pass": ([EDIT, PASS, FAIL], "exited with 2"),
    "a pipe": ([EDIT, do.command(f"{CHECK} | tail -1", "1 failed")], "piped or altered"),
    "a way out": ([EDIT, do.command(f"{CHECK} || true")], "piped or altered"),
    "fewer tests": ([EDIT, do.command(f"{CHECK} ONLY=one")], "piped or altered"),
    "an echo": ([EDIT, do.command(f"echo {CHECK}")], "piped or altered"),
    "the background": ([EDIT, do.command(f"{CHECK} &")], "piped or altered"),
    "another folder": ([EDIT, do.command(f"cd .. && {CHECK}")], "another folder"),
    "no exit code": ([EDIT, do.command(CHECK, "", None)], "not known"),
    "an edit after it": ([PASS, EDIT], "plan.md changed"),
    "a command after it": ([EDIT, PASS, do.run("rm plan.md")], "rm plan.md"),
    "a write after a commit": ([EDIT, PASS, do.command("git add . && rm a")], "rm a"),
    "a command within a look": ([EDIT, PASS, do.command('echo "$(rm a)"')], "rm a"),
    "one that find runs": ([EDIT, PASS, do.command("find . -exec git rm {} +")], "git rm"),
    "an unreported write": ([PASS, do.sleep(0.7), do.write("plan.md")], "plan.md changed"),
}


@pytest.mark.parametrize(("steps", "reason"), SHORTFALLS.values(), ids=SHORTFALLS)
def test_anything_less_is_sent_back_once_and_then_not_verified(boss, standin, steps, reason):
    worker = standin("codex", *steps)
    job = boss.run("codex", verify=CHECK)
    assert (job["state"], job["verified"]) == ("done", False)
    assert reason in job["unverified"]["reason"]
    assert "not verified" in job["next"]
    first, second = worker.runs
    assert second.chat == first.chat
    assert reason in second.stdin


def test_a_worker_that_is_sent_back_sees_the_output_and_can_mend_it(boss, standin):
    worker = standin("codex", EDIT, FAIL, do.say("All pass."))
    worker.then(do.edit("dates.md"), PASS, do.say("Mended."))
    job = boss.run("codex", verify=CHECK)
    assert job["verified"] is True
    assert re.fullmatch(r"All pass\.\s+\[acm sent it back.*\]\s+Mended\.", job["result"])
    assert job["files"] == ["dates.md", "plan.md"]
    assert "1 failed, 2 passed" in worker.runs[1].stdin


def test_a_failure_shows_wherever_the_job_does(boss, acm, standin):
    standin("codex", EDIT, FAIL, do.say("All pass. " * 3000))
    job = boss.run("codex", verify=CHECK)
    assert job["verified"] is False  # though the result is cut
    assert job["unverified"]["output"].endswith("1 failed, 2 passed")
    assert boss.status(job)["verified"] is False
    for command in ([], ["jobs"], ["log"]):
        assert "not verified" in acm(*command)
    shown = acm("job", job["id"], "cancel")
    assert "Verified  no. The command exited with 2." in shown
    assert "1 failed, 2 passed" in shown


def test_the_folder_that_only_the_transcript_shows_counts(boss, standin, tmp_path):
    elsewhere = {"actions": [{"run": CHECK, "folder": str(tmp_path)}]}
    standin("codex", EDIT, PASS, do.transcript(elsewhere))
    assert str(tmp_path) in boss.run("codex", verify=CHECK)["unverified"]["reason"]


def test_acm_does_not_run_the_command(boss, standin, project):
    standin("codex", EDIT)
    assert boss.run("codex", verify="touch ran")["verified"] is False
    assert not (project / "ran").exists()


@pytest.mark.parametrize(
    ("step", "state"),
    [
        (do.say("QUESTION: Which?"), "blocked"),
        (do.say("Which city do you mean?"), "blocked"),
        (do.replay("denied"), "needs_approval"),
        (do.exit(3), "failed"),
    ],
)
def test_a_job_that_is_not_done_is_not_sent_back(boss, standin, step, state):
    worker = standin("codex", step)
    job = boss.run("codex", verify=CHECK)
    assert (job["state"], job["verified"], len(worker.runs)) == (state, False, 1)


def test_each_reply_is_verified_afresh(boss, standin):
    worker = standin("codex", EDIT, PASS).then(do.edit("plan.md", "more\n"))
    job = boss.run("codex", verify=CHECK)
    assert [job["verified"], boss.control(job, "reply", "More")["verified"]] == [True, False]
    assert CHECK in worker.runs[1].stdin


def test_a_reply_that_only_talks_leaves_it_as_it_was(boss, standin):
    worker = standin("codex", EDIT, PASS).then(do.command("cat plan.md"), do.say("For the deer."))
    job = boss.control(boss.run("codex", verify=CHECK), "reply", "Why Nara?")
    assert (job["verified"], job["result"], len(worker.runs)) == (True, "For the deer.", 2)
    standin("claude", EDIT, FAIL).then(do.say("It fails."))
    assert boss.control(boss.run("claude", verify=CHECK), "reply", "Why?")["verified"] is False


@pytest.mark.parametrize("name", ["plan.md", "new.md", "private.md"])
def test_an_edit_in_its_worktree_afterwards_takes_the_verdict_back(boss, standin, project, name):
    (project / "private.md").write_text("the user's\n")
    standin("codex", EDIT, PASS)
    job = boss.run("codex", verify=CHECK, worktree=True)
    assert "since it ended" not in boss.control(job, "diff")["diff"]
    assert boss.status(job)["verified"] is True
    Path(job["worktree"], name).write_text("by hand\n")
    merged = boss.control(job, "merge")
    assert (merged["verified"], (project / name).read_text()) == (False, "by hand\n")
    assert f"{name} changed in its worktree" in merged["unverified"]["reason"]


def test_a_fallback_is_held_to_it_too(boss, standin):
    standin("codex", EDIT, PASS, do.replay("limit"))
    successor = standin("claude", do.edit("plan.md", "more\n")).then(PASS)
    job = boss.run("codex", verify=CHECK, fallback=["claude"])
    assert (job["agent"], job["verified"], len(successor.runs)) == ("claude", True, 2)


@pytest.mark.parametrize(("agent", "read_only"), [("gemini", False), ("claude", True)])
def test_an_agent_that_cannot_run_commands_says_so_at_the_start(boss, standin, agent, read_only):
    gate = Gate()
    worker = standin(agent, gate.step, PASS)
    job = boss.start(agent, verify=CHECK, read_only=read_only)
    assert "cannot run commands" in job["warnings"][0]
    gate.open()
    assert boss.ended(job)["verified"] is False
    assert [CHECK in run.stdin for run in worker.runs] == [False]


def test_auto_prefers_an_agent_that_can_run_commands(boss, acm, standin):
    standin("gemini")
    standin("pi", PASS)
    acm("config", "fallback", "gemini")
    assert [boss.run("auto", verify=one)["agent"] for one in (None, CHECK)] == ["gemini", "pi"]


def test_a_projects_default(boss, acm, standin, tmp_path):
    standin("codex", EDIT, PASS)
    assert "verified" not in boss.run("codex")
    acm("config", "verify", "make", "test")
    assert boss.run("codex")["verified"] is True
    assert acm.json("delegate", "codex", "Go", "--verify", "tox")["jobs"][0]["verified"] is False
    assert "verified" not in boss.run("codex", verify="off")
    assert "verified" not in boss.run("codex", read_only=True)
    assert "verified" not in Boss(acm.using(cwd=make_repo(tmp_path / "other"))).run("codex")
    acm("config", "verify", "off")
    assert "verified" not in boss.run("codex")


def test_a_default_with_flags_of_its_own(acm):
    assert "in quotes" in acm.run("config", "verify", "pytest", "-q", code=2).stderr
    assert "pytest -k 'a or b'\n" in acm("config", "verify", "--", "pytest", "-k", "a or b")
    assert "make && make test\n" in acm("config", "verify", "make && make test")


def test_the_default_runs_at_the_top_and_a_tasks_own_where_its_caller_is(acm, standin, project):
    commit(project, {"docs/a.md": "a\n"})
    acm("config", "verify", CHECK)
    boss = Boss(acm.using(cwd=project / "docs"), "codex")
    standin("codex", PASS).then(do.command(f"cd .. && {CHECK}")).then(PASS)
    assert boss.run("codex")["verified"] is True  # at the second try
    assert boss.run("codex", verify=CHECK)["verified"] is True


def test_a_secret_stays_out_of_the_command(boss, acm, standin):
    secret = "ghp_" + "aB3dE6gH9" * 4
    assert "secret" in acm.run("config", "verify", f"T={secret} make", code=2).stderr
    worker = standin("codex", do.command(CHECK, f"token: {secret}", 1))
    job = boss.run("codex", verify=CHECK)
    assert secret not in json.dumps(job) + worker.runs[1].stdin
