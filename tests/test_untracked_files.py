"""The user's untracked files: a job has them in its worktree, and no commit gets them."""

import subprocess
from pathlib import Path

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


def test_the_user_cannot_add_one_by_force_either(acm, project):
    write(project / "prod.env", "KEY=made-up\n")
    _, theirs = delegated(acm)
    assert "prod.env" in shell(theirs, "git add -f .; git commit -m All")
    assert committed(project) == {"README.md"}


@pytest.mark.parametrize("joining", ["rebase main", "merge main", "merge --squash main"])
def test_an_edit_of_one_outlasts_the_users_commit_of_it_coming_in(acm, standin, project, joining):
    write(project / "fares.py", "fares\n")
    worker = standin("claude", do.run("echo more >> fares.py"))
    worker.then(do.run(f"git {joining} && git status"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    commit(project, {})
    (job,) = acm.json("job", job["id"], "reply", "Catch up")["jobs"]
    assert worker.runs[1].ran[0]["exit"] == 0
    assert "warnings" not in job
    merged(acm, job["id"])
    assert (project / "fares.py").read_text() == "fares\nmore\n"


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


def test_a_worker_is_told_of_them_and_can_commit_its_own_files(acm, standin, project):
    commit(project, {".gitignore": "*\n!*.*\n"})
    write(project / "my notes.md", "private\n")
    adding = do.run("echo Day 1 > plan.md; git add plan.md && git commit -qm Plan")
    worker = standin("claude", adding)
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert "refuses to add the user's untracked files" in worker.runs[0].stdin
    assert git(project, "log", "-1", "--format=%s", job["branch"]) == "Plan"


@pytest.mark.parametrize(
    "command",
    [
        "git mv src lib; git add -A; git commit -qm Move",
        "git mv src lib; git add -A; git commit -qm Move; git rm -q --cached lib/prod.env",
        "git mv src lib; git add -A",
        "git mv src lib; git add -N .",
        "git mv src lib",
        "git add --sparse -f src; git commit -qm All; git mv --sparse src lib",
    ],
)
def test_one_that_moves_with_its_folder_is_on_no_branch_and_stays_guarded(
    acm, standin, project, command
):
    commit(project, {"src/fares.py": "fares\n"})
    write(project / "src/prod.env", "KEY=made-up\n")
    standin("claude", do.run(command))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert ("warnings" in job) == ("commit" in command)
    assert "made-up" not in git(project, "log", "--all", "--patch")
    commit(Path(job["worktree"]), {})
    assert "made-up" not in git(project, "log", "--all", "--patch")
    merged(acm, job["id"])
    assert sorted(files_of(project)) == ["README.md", "lib/fares.py", "lib/prod.env"]


def test_one_that_moves_is_known_though_a_filter_has_changed_it(acm, standin, project):
    git(project, "config", "filter.large.clean", "wc -c")
    commit(project, {"src/fares.py": "fares\n", ".gitattributes": "*.bin filter=large\n"})
    write(project / "src/model.bin", "weights\n")
    standin("claude", do.run("git mv src lib; git add -A; git commit -qm Move"))
    acm("delegate", "claude", "Work", "--worktree")
    assert "model.bin" not in git(project, "log", "--all", "--name-only")


def test_a_worker_that_commits_one_on_another_branch_is_reported(acm, standin, project):
    write(project / "prod.env", "KEY=made-up\n")
    standin("claude", do.run("git switch -c side; git add --sparse -f .; git commit -qm All"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert "your untracked prod.env. Do not push" in job["warnings"][0]


def test_a_tracked_twin_of_one_may_be_committed_under_a_new_name(acm, standin, project):
    commit(project, {"env.example": "KEY=\n"})
    write(project / "prod.env", "KEY=\n")
    standin("claude", do.run("git mv env.example env.sample; git commit -qm Rename"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert git(project, "log", "-1", "--format=%s", job["branch"]) == "Rename"


def test_a_new_file_that_is_left_uncommitted_is_named_in_the_diff(acm, standin, project):
    write(project / "old.md", "mine\n")
    standin("claude", do.run("rm old.md; echo new > new.py"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert "new.py" in job["diff"]


@pytest.mark.parametrize(
    "command",
    [
        "git -C . clean -fdx",
        "echo 'git clean -fdX' | sh",
        "cat draft.md > /dev/null; git stash --all",
        "git sparse-checkout set --cone other",
    ],
)
def test_one_that_is_swept_away_comes_back_as_the_turn_found_it(acm, standin, project, command):
    commit(project, {"docs/plan.md": "Day 1\n"})
    for name in ("docs/draft.md", "docs/old.md"):
        write(project / name, "mine\n")
    worker = standin("claude", do.run("echo more >> docs/draft.md; rm docs/old.md"))
    worker.then(do.run(command))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    (job,) = acm.json("job", job["id"], "reply", "Clean up")["jobs"]
    assert "removed your untracked docs/draft.md" in job["warnings"][0]
    merged(acm, job["id"])
    assert (project / "docs/draft.md").read_text() == "mine\nmore\n"
    assert not (project / "docs/old.md").exists()


def test_forget_says_that_a_job_has_the_last_copy_of_one(acm, project):
    write(project / "thesis.md", "mine\n")
    job, theirs = delegated(acm)
    (theirs / "thesis.md").unlink()
    merged(acm, job)
    question = acm.run("forget", job, stdin="n\n", code=1).stderr
    assert "the last copy of your untracked thesis.md" in question


def test_none_is_copied_to_a_worktree_that_cannot_be_guarded(acm, project, state):
    write(project / "prod.env", "KEY=made-up\n")
    write(project / ".git/config.lock", "")
    (job,) = acm.json("delegate", "codex", "Work", "--worktree")["jobs"]
    assert "could not lock config file" in job["error"]
    assert not (state / "worktrees" / job["id"] / "prod.env").exists()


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
