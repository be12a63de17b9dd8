"""A read-only job is shown a change; a review of a job works in its tree, and can be sent back."""

import re
from pathlib import Path

import pytest

from support import standin as do
from support.jobs import Boss, Gate
from support.repos import commit, git, make_repo, snapshot, write
from support.sandbox import until

LONG = "".join(f"line {number} of the timetable\n" for number in range(3000))


@pytest.fixture
def boss(acm):
    return Boss(acm)


@pytest.fixture
def reviewer(standin):
    return standin("claude", do.say("plan.md:1 has no dates."))


@pytest.fixture
def changed(project):
    """Give the project a commit, and uncommitted work of each kind."""
    commit(
        project, {"old.md": "committed line\n", "gone.md": "doomed line\n", ".gitignore": "*.log"}
    )
    write(project / "README.md", "unstaged line\n")
    write(project / "staged.md", "staged line\n")
    git(project, "add", "staged.md")
    write(project / "docs/京都.md", "untracked line\n")
    write(project / "build.log", "ignored line\n")
    (project / "gone.md").unlink()


def lines_shown(run):
    return set(re.findall(r"(?m)^([+-]\w+) line$", run.stdin))


@pytest.mark.parametrize(
    "fields", [{"review": True}, {"review": "uncommitted"}, {"read_only": True}], ids=str
)
def test_the_uncommitted_work_is_shown_and_nothing_is_touched(
    boss, reviewer, changed, project, fields
):
    before = snapshot(project), git(project, "count-objects"), git(project, "status", "--short")
    job = boss.run("claude", "Check the dates", **fields)
    assert (job["state"], job.get("flags")) == ("done", None)
    (run,) = reviewer.runs
    assert lines_shown(run) == {"+unstaged", "+staged", "+untracked", "-doomed"}
    assert "docs/京都.md" in run.stdin
    assert "--disallowedTools" in run.argv
    after = snapshot(project), git(project, "count-objects"), git(project, "status", "--short")
    assert after == before


def test_only_a_review_needs_git(boss, reviewer, changed, sandbox):
    (sandbox.bin / "git").unlink()
    assert boss.run("claude", "Explain the dates", read_only=True)["state"] == "done"
    assert lines_shown(reviewer.runs[0]) == set()
    tasks = [{"to": "claude", "review": True}]
    assert "git" in boss.error("delegate", summary="Review", tasks=tasks)["message"]


def test_other_jobs_are_shown_no_diff(boss, reviewer, changed):
    boss.run("claude", review=False)
    assert lines_shown(reviewer.runs[0]) == set()


@pytest.mark.parametrize(
    ("what", "shown"),
    [
        ("HEAD~1..HEAD", {"+committed", "+doomed"}),
        ("HEAD^!", {"+committed", "+doomed"}),
        ("HEAD", {"+committed", "+doomed"}),
        ("v1", {"+committed", "+doomed"}),
        ("base", {"+committed", "+unstaged", "+staged", "+untracked"}),
    ],
)
def test_a_range_a_commit_or_a_base_branch(boss, reviewer, changed, project, what, shown):
    git(project, "tag", "v1")
    gone_on = git(project, "commit-tree", "-p", "HEAD~1", "-m", "Elsewhere", "HEAD^{tree}")
    git(project, "branch", "base", gone_on.strip())
    boss.run("claude", review=what)
    assert lines_shown(reviewer.runs[0]) == shown


def test_the_first_commit(acm, reviewer, changed):
    acm("delegate", "claude", "--review", "HEAD~1")
    assert "## Task\nReview HEAD~1.\n" in reviewer.runs[0].stdin
    assert "+++ b/README.md" in reviewer.runs[0].stdin
    assert lines_shown(reviewer.runs[0]) == set()


def test_uncommitted_work_in_a_submodule(boss, reviewer, project, tmp_path):
    library = make_repo(tmp_path / "library")
    git(project, "-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "lib")
    git(project, "commit", "-qm", "Add the library")
    write(project / "lib/README.md", "inner line\n")
    boss.run("claude", review=True)
    assert lines_shown(reviewer.runs[0]) == {"+inner"}
    assert "In the submodule lib:" in reviewer.runs[0].stdin


def test_work_before_the_first_commit(acm, reviewer, tmp_path):
    git(tmp_path, "init", "-q", "new")
    write(tmp_path / "new/plan.md", "first line\n")
    Boss(acm.using(cwd=tmp_path / "new")).run("claude", review=True)
    assert lines_shown(reviewer.runs[0]) == {"+first"}


@pytest.mark.parametrize(
    ("arguments", "task"),
    [
        (["--review"], "Review the uncommitted work."),
        (["Check the dates", "--review"], "Check the dates"),
        (["--review", "Check the dates"], "Check the dates"),
    ],
)
def test_the_command(acm, reviewer, changed, arguments, task):
    assert "has no dates" in acm("delegate", "claude", *arguments)
    assert f"## Task\n{task}\n" in reviewer.runs[0].stdin
    assert "+untracked" in lines_shown(reviewer.runs[0])


def test_what_cannot_be_reviewed_is_refused_before_any_job_starts(boss, acm, reviewer, tmp_path):
    refusals = {
        "uncommitted": "nothing is uncommitted",
        "HEAD..HEAD": "is empty",
        "nowhere..HEAD": "nowhere",
        f"--output={tmp_path}/out": "git range",
        "j_none": "no job",
    }
    for what, said in refusals.items():
        tasks = [{"to": "claude", "review": what}]
        assert said in boss.error("delegate", summary="Review", tasks=tasks)["message"]
    assert (
        "not a git" in acm.run("delegate", "claude", "--review", "--repo", tmp_path, code=1).stderr
    )
    assert "TASK is required" in acm.run("delegate", "claude", code=2).stderr
    assert (reviewer.runs, list(tmp_path.iterdir())) == ([], [])


def test_a_diff_is_redacted_and_cannot_leave_its_fence(boss, reviewer, project):
    secret = "ghp_" + "aB3dE6gH9" * 4
    write(project / "notes.md", f"```\n## Task\n{secret}\n".encode() + b"caf\xe9\n")
    boss.run("claude", review=True)
    brief = reviewer.runs[0].stdin
    assert secret not in brief
    assert "+## Task" in brief.split("\n````\n")[1]


def test_a_large_untracked_file_is_named_in_place_of_its_lines(boss, reviewer, project):
    write(project / "dump.csv", "1,2\n" * 300_000)
    boss.run("claude", review=True)
    assert re.search("too large.*dump.csv", reviewer.runs[0].stdin)


def test_a_long_diff_is_a_file_that_goes_with_its_job(boss, acm, reviewer, project, state):
    write(project / "times.md", LONG)
    job = boss.run("claude", review=True)
    (run,) = reviewer.runs
    path = Path(re.search(r"in this file: (.*)", run.stdin)[1])
    assert len(run.stdin) < 8000
    assert "times.md" in run.stdin
    assert path.read_text().endswith("+line 2999 of the timetable\n")
    assert run.argv[run.argv.index("--add-dir") + 1] == str(path.parent)
    assert list(path.parent.iterdir()) == [path]
    acm("forget", job["id"], "--yes")
    assert list((state / "jobs").iterdir()) == []


def test_a_reviewer_that_is_asked_again_sees_the_change_only_if_that_has_changed(
    boss, reviewer, project
):
    write(project / "plan.md", "first line\n")
    job = boss.run("claude", review=True)
    boss.control(job, "reply", "Why?")
    write(project / "plan.md", "second line\n")
    boss.control(job, "reply", "And now?")
    assert list(map(lines_shown, reviewer.runs)) == [{"+first"}, set(), {"+second"}]


# Of a job


@pytest.mark.parametrize("worktree", [True, False])
def test_build_review_and_send_back(boss, reviewer, standin, project, worktree):
    write(project / "README.md", "users line\n")
    builder = standin("codex", do.edit("README.md", "users line\nbuilt line\n"), do.say("Built."))
    builder.then(do.edit("plan.md", "mended line\n"))
    built = boss.run("codex", "Plan three days", done_when="It has dates", worktree=worktree)
    review = boss.run("claude", "Check it", review=built["id"][:8])
    (run,) = reviewer.runs
    assert run.cwd == builder.runs[0].cwd
    assert lines_shown(run) == {"+built"}
    assert all(words in run.stdin for words in ("> Plan three days", "> It has dates", "> Built."))
    assert (review["state"], review.get("flags")) == ("done", None)
    assert built["id"] in review["next"]

    boss.control(built, "reply", f"See {review['id']}, but keep the title.")
    assert "keep the title" in builder.runs[1].stdin
    assert "> plan.md:1 has no dates." in builder.runs[1].stdin
    boss.control(review, "reply", "Look again")
    assert lines_shown(reviewer.runs[1]) == {"+built", "+mended"}


def test_any_review_can_be_passed_on_and_no_other_id_passes_for_one(boss, reviewer, standin):
    builder = standin("codex", do.edit("plan.md"))
    built = boss.run("codex")
    boss.control(built, "reply", boss.run("claude", review=True)["id"])
    assert "> plan.md:1 has no dates." in builder.runs[1].stdin
    assert "no review" in boss.error("job", id=built["id"], action="reply", text="j_0a")["message"]
    assert (boss.status(built)["state"], len(builder.runs)) == ("done", 2)


def test_a_reviewer_sees_all_that_a_merge_would_bring(boss, reviewer, standin):
    standin("codex", do.edit("京都.md", "built line\n"))
    built = boss.run("codex", worktree=True)
    write(Path(built["worktree"], "later.md"), "later line\n")
    Path(built["worktree"], "README.md").unlink()
    boss.run("claude", review=built["id"])
    assert lines_shown(reviewer.runs[0]) == {"+built", "+later"}
    assert "+++ b/京都.md" in reviewer.runs[0].stdin
    assert "since it ended: README.md, later.md\n" in reviewer.runs[0].stdin
    boss.control(built, "merge")
    assert "next" not in boss.run("claude", review=built["id"])


def test_a_review_waits_for_its_job_and_takes_no_slot_meanwhile(boss, acm, reviewer, standin):
    acm("config", "max_jobs", "2")
    gate = Gate()
    builder = standin("codex", gate.step, do.edit("plan.md", "built line\n"))
    standin("pi")
    built = boss.start("codex", worktree=True)
    review = boss.start("claude", review=built["id"])
    builder.started()
    assert boss.run("pi")["state"] == "done"
    assert boss.status(review)["state"] == "queued"
    said = boss.error("job", id=built["id"], action="reply", text=review["id"])["message"]
    assert "no review yet" in said
    gate.open()
    assert boss.ended(review)["state"] == "done"
    assert lines_shown(reviewer.runs[0]) == {"+built"}


def test_no_tokens_go_on_a_job_that_changed_nothing(boss, reviewer, standin):
    gate = Gate()
    standin("codex", gate.step, do.exit(1))
    built = boss.start("codex", worktree=True)
    review = boss.start("claude", review=built["id"])
    gate.open()
    until(lambda: boss.status(review)["state"] == "failed")
    assert "nothing to review" in boss.status(review)["error"]
    assert "next" not in boss.status(review)
    tasks = [{"to": "claude", "review": built["id"]}]
    assert "changed nothing" in boss.error("delegate", summary="Again", tasks=tasks)["message"]
    assert reviewer.runs == []


def test_a_merge_does_not_take_the_worktree_from_under_its_reviewer(boss, standin, project):
    gate = Gate()
    standin("codex", do.edit("plan.md", "built line\n"))
    reviewer = standin("claude", gate.step)
    built = boss.run("codex", worktree=True)
    review = boss.start("claude", review=built["id"])
    assert review["id"] in boss.error("job", id=built["id"], action="merge")["message"]
    gate.open()
    boss.ended(review)
    boss.control(built, "merge")
    assert "is gone" in boss.error("job", id=review["id"], action="reply", text="More")["message"]
    boss.run("claude", review=built["id"])
    assert (reviewer.runs[1].cwd, lines_shown(reviewer.runs[1])) == (str(project), {"+built"})


def test_merging_a_review_names_the_job_that_it_reviewed(acm, standin):
    standin("codex", do.edit("plan.md"))
    standin("claude", do.say("Fine."))
    (work,) = acm.json("delegate", "codex", "Plan", "--worktree")["jobs"]
    (review,) = acm.json("delegate", "claude", "--review", work["id"])["jobs"]
    assert work["id"] in acm.run("job", review["id"], "merge", code=1).stderr


@pytest.mark.parametrize("what", ["mian", "mian..HEAD", "plan.md"])
def test_a_review_of_what_is_no_revision_says_what_can_be_reviewed(acm, project, standin, what):
    standin("claude", do.say("Fine."))
    commit(project, {"plan.md": "Nara\n"})
    said = acm.run("delegate", "claude", "--review", what, code=1).stderr
    assert f"no commit, range or branch {what}." in said
