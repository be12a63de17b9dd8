"""The user's untracked files: a job has them in its worktree, and no commit gets them."""

import subprocess

import pytest

from support import standin as do
from support.merging import delegated, files_of, merged
from support.repos import commit, git, make_repo, write


@pytest.fixture(autouse=True)
def idle_worker(standin):
    standin("codex")


def shell(folder, line):
    """Run a line as the user would, in a terminal of their own. Return what it printed."""
    done = subprocess.run(line, shell=True, cwd=folder, capture_output=True, encoding="utf-8")
    return done.stdout + done.stderr


def committed(project):
    """Return the names of the files in any of a repository's commits."""
    return set(git(project, "log", "--all", "--format=", "--name-only").split())


@pytest.mark.parametrize("name", ["prod.env", "a [b]*.env", "#odd "])
def test_an_untracked_file_enters_no_commit_whatever_the_worker_commits(
    acm, standin, project, name
):
    secret = git(project, "hash-object", write(project / name, "KEY=made-up\n"))
    steps = (
        do.run("echo Day 1 > plan.md; git add --all; git commit -qm Plan"),
        do.run(f"cp './{name}' copy.env"),
    )
    standin("claude", *steps)
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert git(project, "ls-tree", "--name-only", job["branch"]).split() == ["README.md", "plan.md"]
    assert subprocess.run(["git", "cat-file", "-e", secret], cwd=project).returncode


def test_an_untracked_file_that_was_renamed_and_edited_is_not_committed(acm, standin, project):
    write(project / "diary.txt", "private\n")
    standin("claude", do.run("mv diary.txt notes.md; echo more >> notes.md"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert git(project, "ls-tree", "--name-only", job["branch"]) == "README.md"
    merged(acm, job["id"])
    assert (project / "notes.md").read_text() == "private\nmore\n"


def test_a_worker_that_cleans_away_ignored_files_deletes_only_the_untracked_ones_that_it_names(
    acm, standin, project
):
    for name in ("thesis.md", "old.md"):
        write(project / name, "mine\n")
    standin("claude", do.run("git clean -fdXq; rm -f old.md"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert job["files"] == ["old.md"]
    merged(acm, job["id"])
    assert sorted(files_of(project)) == ["README.md", "thesis.md"]


NO_RULE, EXCEPTION, ALLOW_LIST = "*.log\n", "*.env\n!/[as]*.env\n", "*\n!*.*\n"


@pytest.mark.parametrize(
    "name, rules, command",
    [
        ("staging.env", EXCEPTION, "git add --all"),
        ("a [b]\t*.env", ALLOW_LIST, "git add --all"),
        ("a [b]\t*.env", NO_RULE, "git add --all --force"),
        ("staging.env", EXCEPTION, "git reset --hard; git switch -c side; git add ."),
        ("staging.env", NO_RULE, "git add --intent-to-add --force .; git commit -qam All"),
        ("staging.env", ALLOW_LIST, "git stash --all"),
    ],
)
def test_no_rule_or_flag_lets_an_untracked_file_into_git(
    acm, standin, project, name, rules, command
):
    commit(project, {".gitignore": rules})
    secret = git(project, "hash-object", write(project / name, "KEY=made-up\n"))
    standin("claude", do.run(f"echo Day 1 > plan.md; {command}; git commit -qm Plan"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert subprocess.run(["git", "cat-file", "-e", secret], cwd=project).returncode
    assert ".env" not in git(project, "log", "--all", "--name-only")
    merged(acm, job["id"])
    assert (project / "plan.md").read_text() == "Day 1\n"
    assert (project / name).read_text() == "KEY=made-up\n"


def test_the_user_commits_a_jobs_work_without_them(acm, project):
    write(project / "prod.env", "KEY=made-up\n")
    (project / "data").symlink_to("/mnt/data")
    _, theirs = delegated(acm)
    commit(theirs, {"plan.md": "Day 1\n"})
    assert committed(project) == {"README.md", "plan.md"}
    assert git(project, "status", "--porcelain").splitlines() == ["?? data", "?? prod.env"]


@pytest.mark.parametrize("checkout", ["whole", "sparse"])
def test_neither_a_link_nor_a_file_with_a_filter_of_its_own_can_be_added(acm, project, checkout):
    git(project, "config", "filter.large.clean", "wc -c")
    rules = {".gitignore": "!*.bin\n!data\n", ".gitattributes": "*.bin filter=large\n"}
    commit(project, rules | {"in/a.md": "a\n", "out/b.md": "b\n"})
    if checkout == "sparse":
        git(project, "sparse-checkout", "set", "--cone", "in")
    write(project / "model.bin", "weights\n")
    (project / "data").symlink_to("/mnt/data")
    before = committed(project)
    job, theirs = delegated(acm)
    for adding in ("git add -A", "git reset --hard; git add -f .", "git add -fN data model.bin"):
        said = shell(theirs, f"{adding}; echo more >> in/plan.md; git add in; git commit -am All")
        assert "warning" not in said
        assert committed(project) == before | {"in/plan.md"}
    assert (theirs / "out").exists() == (checkout == "whole")
    assert "kept" not in merged(acm, job)
    assert (project / "in/plan.md").read_text() == "more\n" * 3
    assert (project / "data").is_symlink()


def test_a_file_with_no_filter_of_its_own_is_refused_to_the_user_too(acm, project):
    write(project / "prod.env", "KEY=made-up\n")
    _, theirs = delegated(acm)
    assert "untracked file of the user" in shell(theirs, "git add -f .; git commit -m All")
    assert committed(project) == {"README.md"}


@pytest.mark.parametrize("joining", ["rebase main", "merge --no-commit main"])
def test_one_that_the_user_has_since_committed_is_like_any_other(acm, project, joining):
    write(project / "fares.py", "fares\n")
    _, theirs = delegated(acm)
    commit(theirs, {"plan.md": "Day 1\n"})
    commit(project, {})
    git(theirs, *joining.split())
    commit(theirs, {"fares.py": "fares\nmore\n"})
    assert git(theirs, "show", "HEAD:fares.py") == "fares\nmore"


def test_jobs_that_start_together_are_all_guarded_and_leave_the_settings_as_they_were(
    acm, connect, project
):
    write(project / "prod.env", "KEY=made-up\n")
    settings = (project / ".git/config").read_bytes()
    tasks = [{"to": "codex", "task": "Work", "worktree": True}] * 3
    jobs = connect("claude").call("delegate", summary="Work", tasks=tasks)["jobs"]
    assert [git(job["worktree"], "status", "--porcelain") for job in jobs] == [""] * 3
    merged(acm, jobs[0]["id"])
    for job in jobs[1:]:
        assert git(job["worktree"], "status", "--porcelain") == ""
        acm("forget", job["id"], "--yes")
    assert (project / ".git/config").read_bytes() == settings


def test_without_untracked_files_the_repositorys_settings_are_not_touched(acm, project):
    settings = (project / ".git/config").read_bytes()
    delegated(acm)
    assert (project / ".git/config").read_bytes() == settings


def test_the_guard_holds_for_a_linked_worktree_of_a_repository_that_then_moves(acm, tmp_path):
    repository = make_repo(tmp_path / "first")
    git(repository, "worktree", "add", "--quiet", tmp_path / "linked")
    write(tmp_path / "linked/prod.env", "KEY=made-up\n")
    _, theirs = delegated(acm.using(cwd=tmp_path / "linked"))
    repository = repository.rename(tmp_path / "moved")
    git(repository, "worktree", "repair", theirs)
    commit(theirs, {"plan.md": "Day 1\n"})
    assert committed(repository) == {"README.md", "plan.md"}


def test_a_job_started_in_another_jobs_worktree_has_them_and_guards_them(acm, project):
    write(project / "prod.env", "KEY=made-up\n")
    _, outer = delegated(acm)
    _, inner = delegated(acm.using(cwd=outer))
    assert (inner / "prod.env").read_text() == "KEY=made-up\n"
    commit(inner, {"plan.md": "Day 1\n"})
    assert committed(project) == {"README.md", "plan.md"}


def test_a_worker_is_told_why_it_cannot_add_one_and_can_commit_its_own_files(acm, standin, project):
    commit(project, {".gitignore": "*\n!*.*\n"})
    write(project / "my notes.md", "private\n")
    adding = do.run("echo Day 1 > my_notes.md; git add --all")
    worker = standin("claude", adding, do.run("git add my_notes.md && git commit -qm Plan"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert "acm: my notes.md is an untracked file of the user" in worker.runs[0].ran[0]["output"]
    assert git(project, "log", "-1", "--format=%s", job["branch"]) == "Plan"


def test_the_users_own_attributes_still_hold_for_the_worker(acm, standin, home):
    write(home / ".config/git/attributes", "*.md text")
    worker = standin("claude", do.run("git check-attr text README.md"))
    acm("delegate", "claude", "Work", "--worktree")
    assert worker.runs[0].ran[0]["output"].strip() == "README.md: text: set"


def test_a_worker_that_overrules_the_guard_and_commits_one_is_reported(acm, standin, project):
    write(project / "prod.env", "KEY=made-up\n")
    unguarded = "git -c filter.acm.clean=cat"
    standin("claude", do.run(f"{unguarded} add -f prod.env; {unguarded} commit -qm All"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert "committed your untracked prod.env" in job["warnings"][0]


def test_the_users_own_ignore_rules_still_hold_for_the_worker(acm, standin, home):
    write(home / ".config/git/ignore", "*.swp")
    worker = standin("claude", do.run("touch a.swp b.md; git status --porcelain"))
    acm("delegate", "claude", "Work", "--worktree")
    assert worker.runs[0].ran[0]["output"].strip() == "?? b.md"


def test_an_edit_of_an_untracked_file_is_in_the_jobs_diff(acm, standin, project):
    write(project / "draft.md", "Day 1\n")
    standin("claude", do.edit("draft.md", "Day 1\nDay 2\n"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert job["files"] == ["draft.md"]
    assert job["diff"] == "Untracked: draft.md\n@@ -1 +1,2 @@\n Day 1\n+Day 2"
