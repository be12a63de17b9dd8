"""A job in a worktree of its own, and merging it."""

import json
import os
import signal
from pathlib import Path

import pytest

from support import standin as do
from support.jobs import Boss, Gate, runs_acm
from support.repos import commit, git, snapshot, write
from support.sandbox import until


@pytest.fixture
def boss(acm):
    return Boss(acm)


LINES = "".join(f"line {number}\n" for number in range(20))


def standing(project):
    """Return all that a job must leave of the user's tree: files, index, commit, branch, stash."""
    files = {
        path: content for path, content in snapshot(project).items() if not path.startswith(".git/")
    }
    questions = ("ls-files --stage", "rev-parse HEAD", "status --porcelain --branch", "stash list")
    return files, [git(project, *question.split()) for question in questions]


def test_a_job_starts_from_the_working_state_and_leaves_the_users_tree_alone(
    boss, standin, project
):
    write(project / "README.md", "unstaged\n")
    write(project / "staged.md", "staged\n")
    git(project, "add", "staged.md")
    write(project / "untracked.md", "untracked\n")
    before = standing(project)
    worker = standin(
        "opencode", do.run("cat *.md; git branch --show-current"), do.edit("plan.md", "Day 1\n")
    )
    job = boss.run("opencode", worktree=True)
    run = worker.runs[0]
    assert run.ran[0]["output"].split() == ["unstaged", "staged", "untracked", job["branch"]]
    assert run.cwd == run.env["PWD"] == job["worktree"] != str(project)
    assert (job["state"], job["files"]) == ("done", ["plan.md"])
    assert "+Day 1" in job["diff"]
    assert "staged" not in job["diff"]
    assert "merge" in job["next"]
    assert job["worktree"] in job["open"]
    assert standing(project) == before
    assert boss.control(job, "merge")["merged"]
    files, answers = standing(project)
    assert (files, answers[:2]) == (before[0] | {"plan.md": b"Day 1\n"}, before[1][:2])
    assert len(git(project, "worktree", "list").splitlines()) == 1
    assert git(project, "branch") == "* main"
    assert not os.path.exists(job["worktree"])
    assert boss.control(job, "merge")["merged"]
    assert "merged" in boss.error("job", id=job["id"], action="reply", text="More")["message"]


def test_every_kind_of_change_is_merged(boss, standin, project):
    commit(
        project,
        {"gone": "a\n", "old": LINES, "tool": "c\n", "crlf": b"a\r\nb\r\n", "latin": b"caf\xe9\n"},
    )
    changes = [
        "rm gone; mv old new; git add -A; git commit -qm Move;"
        " chmod +x tool; ln -s new link; : > empty",
        r"printf 'c\r\n' >> crlf; printf '\351t\351' >> latin; printf '\0\1\377' > zz.bin",
    ]
    standin("codex", *map(do.run, changes), do.write("深い/a b.md", "trailing  \n\n"))
    job = boss.run("codex", worktree=True)
    theirs = {
        path: content for path, content in snapshot(Path(job["worktree"])).items() if path != ".git"
    }
    assert theirs["zz.bin"] == b"\0\1\xff"
    boss.control(job, "merge")
    assert standing(project)[0] == theirs
    assert (project / "link").is_symlink()
    assert os.access(project / "tool", os.X_OK)


@pytest.mark.parametrize("has_branch", [True, False])
def test_a_deleted_worktree_is_merged_from_its_branch_or_not_at_all(
    boss, standin, project, has_branch
):
    standin("codex", do.edit("plan.md"))
    job = boss.run("codex", worktree=True)
    git(project, "worktree", "remove", "--force", job["worktree"])
    if has_branch:
        (warning,) = boss.call("job", id=job["id"], action="merge")["problems"]
        assert "made again from its branch" in warning
    else:
        git(project, "branch", "-D", job["branch"])
        assert "Nothing was merged" in boss.error("job", id=job["id"], action="merge")["message"]
    assert (project / "plan.md").exists() == has_branch


def test_a_branch_that_git_keeps_is_not_said_to_be_gone(acm, boss, standin, project, tmp_path):
    standin("codex", do.edit("plan.md"))
    job = boss.run("codex", worktree=True)
    git(project, "worktree", "add", "--force", tmp_path / "look", job["branch"])
    assert "Its branch stays" in acm("job", job["id"], "merge")
    assert job["branch"] in git(project, "branch")


def test_a_conflict_is_settled_as_its_message_says(boss, standin, project):
    standin("codex", do.edit("README.md", "theirs\n"), do.edit("fine.md"))
    job = boss.run("codex", worktree=True)
    write(project / "README.md", "ours\n")
    assert "both here and there" in boss.error("job", id=job["id"], action="merge")["message"]
    for folder in (project, Path(job["worktree"])):
        write(folder / "README.md", "ours and theirs\n")
    assert "kept" not in boss.control(job, "merge")
    assert (project / "README.md").read_text() == "ours and theirs\n"
    assert (project / "fine.md").exists()


@pytest.mark.parametrize("committed", [False, True])
def test_a_conflict_names_the_files_and_changes_nothing(boss, standin, project, committed):
    standin(
        "codex",
        do.edit("README.md", "theirs\n"),
        do.edit("both.md", "theirs\n"),
        do.edit("fine.md"),
    )
    job = boss.run("codex", worktree=True)
    ours = {"README.md": "ours\n", "both.md": "ours\n"}
    for name, text in ours.items():
        write(project / name, text)
    if committed:
        commit(project, {})
    before = standing(project)
    message = boss.error("job", id=job["id"], action="merge")["message"]
    assert [name for name in ("README.md", "both.md", "fine.md") if name in message] == list(ours)
    assert standing(project) == before
    assert git(job["worktree"], "status", "--porcelain", "--branch") == f"## {job['branch']}"
    write(project / "README.md", "# Trip\n")
    (project / "both.md").unlink()
    boss.control(job, "merge")
    assert standing(project)[0] == {
        "README.md": b"theirs\n",
        "both.md": b"theirs\n",
        "fine.md": b"edited\n",
    }


def test_two_jobs_and_the_user_change_one_file_in_different_places(boss, standin, project):
    commit(project, {"plan.md": LINES})
    standin("codex", do.edit("plan.md", LINES.replace("line 0", "codex")))
    standin("claude", do.edit("plan.md", LINES.replace("line 19", "claude")))
    jobs = boss.delegate(
        *({"to": agent, "task": "Go", "worktree": True} for agent in ("codex", "claude"))
    )
    assert [(job["files"], job.get("unattributed")) for job in jobs] == [(["plan.md"], None)] * 2
    commit(project, {"plan.md": LINES.replace("line 10", "user")})
    for job in jobs:
        boss.control(job, "merge")
    assert [line for line in (project / "plan.md").read_text().splitlines() if " " not in line] == [
        "codex",
        "user",
        "claude",
    ]


def test_a_merge_does_not_overwrite_a_file_that_git_ignores(boss, standin, project):
    standin("codex", do.edit("local.cfg", "theirs\n"), do.edit("a.md"))
    job = boss.run("codex", worktree=True)
    write(project / ".gitignore", "local.cfg\n")
    write(project / "local.cfg", "ours\n")
    before = standing(project)
    assert "local.cfg" in boss.error("job", id=job["id"], action="merge")["message"]
    assert standing(project) == before


def test_a_job_that_changed_nothing_merges_to_nothing(boss, standin, project):
    standin("codex")
    job, before = boss.run("codex", worktree=True), standing(project)
    assert "diff" not in job
    assert boss.control(job, "merge")["merged"]
    assert standing(project) == before


def test_a_reply_goes_on_in_the_same_worktree_and_subfolder(acm, standin, project):
    commit(project, {"docs/a.md": "a\n"})
    boss = Boss(acm.using(cwd=project / "docs"))
    worker = standin("gemini", do.edit("one.md"), do.say("QUESTION: More?")).then(do.edit("two.md"))
    job = boss.control(boss.run("gemini", worktree=True), "reply", "Yes")
    assert {run.cwd for run in worker.runs} == {f"{job['worktree']}/docs"}
    assert job["files"] == ["docs/one.md", "docs/two.md"]
    boss.control(job, "merge")
    assert sorted(os.listdir(project / "docs")) == ["a.md", "one.md", "two.md"]


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_partial_work_can_be_merged(boss, standin, project, ending):
    worker = standin("codex", do.edit("plan.md"), do.say("Half way."), Gate().step)
    job = boss.start("codex", worktree=True)
    until(lambda: boss.status(job).get("doing") == "Half way.")
    if ending == "cancelled":
        boss.control(job, "cancel")
    else:
        os.kill(worker.runs[0].ppid, signal.SIGKILL)
    assert boss.ended(job)["state"] == ending
    boss.control(job, "merge")
    assert (project / "plan.md").exists()


def test_a_worker_in_a_worktree_shares_notes_but_not_holds(boss, acm, connect, standin):
    connect("gemini").call("context", hold=["plan.md"])
    claims, notes = (
        runs_acm(acm, "context", "--hold", "plan.md"),
        runs_acm(acm, "note", "Rain is due"),
    )
    worker = standin("codex", claims, notes, do.edit("plan.md"))
    job = boss.run("codex", worktree=True)
    assert "busy" not in json.loads(worker.runs[0].ran[0]["output"])
    assert "flags" not in job
    boss.control(job, "merge")
    assert [note["text"] for note in boss.call("context")["notes"]] == ["Rain is due"]


def test_the_users_git_settings_and_hooks_play_no_part(acm, standin, project, tmp_path):
    nameless = {
        f"GIT_{who}_{what}": None for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    settings = {
        "commit.gpgsign": "true",
        "merge.ff": "only",
        "diff.noprefix": "true",
        "color.ui": "always",
    }
    for key, value in (
        settings | {"user.useConfigOnly": "true", "apply.whitespace": "error"}
    ).items():
        git(project, "config", key, value)
    for hook in ("pre-commit", "post-checkout", "pre-merge-commit"):
        write(project / ".git/hooks" / hook, f"#!/bin/sh\ntouch {tmp_path}/hook\nexit 1\n").chmod(
            0o755
        )
    standin("codex", do.edit("docs/plan.md", "space \n"))
    boss = Boss(acm.using(env=nameless))
    job = boss.run("codex", worktree=True)
    write(project / "mine.md", "text\n")
    boss.control(job, "merge")
    assert (project / "docs/plan.md").read_text() == "space \n"
    assert not (tmp_path / "hook").exists()


def test_a_worktree_needs_git_but_no_commit(acm, standin, tmp_path):
    standin("codex", do.edit("plan.md"))
    boss, task = Boss(acm.using(cwd=tmp_path)), {"to": "codex", "task": "Go", "worktree": True}
    assert "git" in boss.error("delegate", summary="Plan", tasks=[task])["message"]
    git(tmp_path, "init", "--quiet")
    boss.control(boss.run(**task), "merge")
    assert (tmp_path / "plan.md").exists()


def test_an_ignored_file_that_the_job_wrote_is_merged_unless_the_users_differs(
    boss, standin, project
):
    commit(project, {".gitignore": "*.env\n"})
    standin("codex", do.edit("local.env", "theirs\n"), do.edit("plan.md"))
    job = boss.run("codex", worktree=True)
    ours = write(project / "local.env", "ours\n")
    before, refusal = standing(project), boss.error("job", id=job["id"], action="merge")
    assert refusal["error"] == "conflict" and "local.env" in refusal["message"]
    assert standing(project) == before
    ours.unlink()
    boss.control(job, "merge")
    assert standing(project)[0] == before[0] | {"local.env": b"theirs\n", "plan.md": b"edited\n"}


def test_a_long_note_from_a_worktree_reaches_the_users_shared_file(boss, acm, standin, project):
    acm("share")
    commit(project, {})
    standin("codex", runs_acm(acm, "note", "The ferry needs booking", "--tier", "long"))
    boss.run("codex", worktree=True)
    assert "The ferry needs booking" in (project / ".context/CONTEXT.md").read_text()


def test_a_job_that_changed_nothing_says_how_its_worktree_goes(acm, boss, standin):
    standin("codex", do.say("All is well."))
    job = boss.run("codex", worktree=True)["id"]
    assert f"`acm job {job} merge` removes its worktree" in acm("read", job)
    assert "It had nothing to merge. Its branch is gone." in acm("job", job, "merge")
    question = acm.run("forget", "project", code=1)
    assert "Erase all notes" in question.stderr
    assert job not in question.stdout + question.stderr
