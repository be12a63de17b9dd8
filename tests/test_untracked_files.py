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


def test_such_a_job_can_start_where_one_has_become_a_folder(acm, project):
    write(project / "notes", "mine\n")
    _, first = delegated(acm)
    (first / "notes").unlink()
    write(first / "notes/a.md", "Day 1\n")
    _, second = delegated(acm.using(cwd=first))
    assert (second / "notes/a.md").read_text() == "Day 1\n"


def test_such_a_job_does_not_reach_through_a_link_that_has_a_folders_place(acm, project, tmp_path):
    write(project / "docs/a.md", "mine\n")
    _, first = delegated(acm)
    (first / "docs").rename(tmp_path / "docs")
    (first / "docs").symlink_to(tmp_path / "docs")
    delegated(acm.using(cwd=first))
    assert (tmp_path / "docs/a.md").read_text() == "mine\n"


def test_a_merge_writes_none_through_a_link_in_an_older_commit(acm, project, tmp_path):
    elsewhere = write(tmp_path / "a.md", "another\n")
    (project / "docs").symlink_to(tmp_path)
    shell(project, f"{SAVE} Link; rm docs; {SAVE} Unlink")
    write(project / "docs/a.md", "mine\n")
    job, theirs = delegated(acm)
    shell(theirs, "rm -r docs; git checkout HEAD~1")
    refusal = acm.run("job", job, "merge", code=None).stderr
    assert elsewhere.read_text() == "another\n"
    assert (project / "docs/a.md").read_text() == "mine\n"
    assert "docs/a.md cannot be copied, as docs is not a folder" in refusal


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
        "git mv src lib; echo PORT=80000000000 >> lib/prod.env; git add -A",
        "echo PORT=80000000000 >> src/prod.env; git mv src lib; git add -A; git commit -qm Move",
        "git mv src lib; git add -A; git commit -qm Move; git tag v1; git branch backup",
        "git mv src lib; git add -A; git commit -qm Move; git switch --detach",
        "git switch --detach; git mv src lib; git add -A; git commit -qm Move",
        "git switch -c side; git mv src lib; git add -A; git commit -qm Move",
        "git mv src lib; git add -A; git commit -q --amend -m Move",
        "git mv src lib; git add -A; git commit -qm Move; git rebase --force-rebase --signoff main",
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


def worked(acm, standin, *turns):
    """Return a job with a worktree, whose worker has run one of these lines in each turn."""
    worker = standin("claude", do.run(turns[0]))
    for line in turns[1:]:
        worker.then(do.run(line))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    for _ in turns[1:]:
        (job,) = acm.json("job", job["id"], "reply", "Go on")["jobs"]
    assert job["state"] == "done"
    return job


SAVE = "git add -A; git commit -qm"


@pytest.mark.parametrize(
    "turns",
    [
        [f"git switch -c side; git add --sparse -f .; {SAVE} All; git switch -"],
        [f"mv prod.env 'new\nname'; echo A=1 >> 'new\nname'; {SAVE} All"],
        [f"mkdir old; mv prod.env old; echo A=1 >> old/prod.env; {SAVE} All; git rm -r old"],
        [f"cp prod.env copy.txt; {SAVE} All; echo KEY= > copy.txt; {SAVE} Blank"],
        [f"echo A=1 > copy.txt; {SAVE} All", "cp prod.env copy.txt"],
        ["echo A=1 >> prod.env", "cp prod.env prod.env.bak; echo B=2 >> prod.env"],
        ["echo A=1 >> prod.env; cp prod.env prod.env.bak"],
        [f"echo b > README.md; cp prod.env a; {SAVE} All; git merge other"],  # which conflicts
        ["git checkout --orphan fresh; cp prod.env a; git add -A"],
    ],
)
@pytest.mark.parametrize("logs", ["true", "false"])
def test_one_is_on_no_branch_under_any_name(acm, standin, project, turns, logs):
    shell(project, f"git switch -c other; echo a > README.md; {SAVE} Other; git switch main")
    git(project, "config", "core.logAllRefUpdates", logs)
    write(project / "prod.env", "KEY=made-up\n")
    worked(acm, standin, *turns)
    assert "made-up" not in git(project, "log", "--all", "--patch")


def test_commits_that_are_made_again_keep_all_else_and_are_reported_once(acm, standin, project):
    write(project / "draft.md", "mine\n")
    first = f"echo 1 > one.md; cp draft.md two.md; {SAVE} One -m Why --author 'Bot <b@x.example>'"
    job = worked(acm, standin, f"{first}; echo 2 > two.md; {SAVE} Two")
    assert job["warnings"] == [
        "It committed your untracked two.md. Its commits were made again without that."
    ]
    log = git(project, "log", "--format=%s %b", "--name-only", f"main..{job['branch']}")
    assert log.split() == ["Two", "two.md", "One", "Why", "one.md"]
    assert git(project, "log", "-1", "--format=%an", f"{job['branch']}~") == "Bot"
    git(project, "fsck", "--strict")
    standin("claude", do.run(f"echo 3 >> two.md; {SAVE} Three"))
    (job,) = acm.json("job", job["id"], "reply", "Go on")["jobs"]
    assert "warnings" not in job
    assert git(project, "show", f"{job['branch']}:two.md") == "2\n3"


def test_a_merge_names_a_commit_that_was_left_as_it_was_made_again(acm, standin, project):
    write(project / "prod.env", "KEY=made-up\n")
    making = f"cp prod.env a.env; echo 1 > one.md; {SAVE} All"
    job = worked(acm, standin, f"git switch -c side; {making}; git switch -")
    side = git(project, "rev-parse", "--short=12", "side")
    assert merged(acm, job["id"])["kept"] == [f"the commit {side}, on a branch that it left"]


def test_what_still_holds_one_is_named(acm, standin, project):
    write(project / "prod.env", "KEY=made-up\n")
    job = worked(acm, standin, f"cp prod.env a.env; {SAVE} All; git tag -a v1 -m First")
    assert "a.env is still in v1" in job["warnings"][1]


@pytest.mark.parametrize(
    "joining",
    [
        "git merge --no-ff --no-edit other",
        "git switch other; git switch -; git merge --squash other; git commit -qm Squash",
        f"git switch other; echo 1 > one.md; {SAVE} One; git reset --hard HEAD~",
    ],
)
def test_a_branch_of_the_users_that_tracks_one_stays_as_it_is(acm, standin, project, joining):
    shell(project, f"git switch -c other; echo mine > draft.md; {SAVE} Draft; git switch main")
    write(project / "draft.md", "mine\n")
    before = git(project, "rev-parse", "other")
    worked(acm, standin, joining)
    assert git(project, "rev-parse", "other") == before


@pytest.mark.parametrize(
    "making, name",
    [
        ("echo '{}' > new.json", "new.json"),
        ("mv fares.py prices.py", "prices.py"),
        ("cp draft.md README.md", "README.md"),
    ],
)
def test_a_file_that_only_looks_like_one_is_committed(acm, standin, project, making, name):
    commit(project, {"fares.py": "fares\n"})
    for file in ("fares.py", "fares.py.bak"):
        write(project / file, "fares\nmore\n")
    write(project / "settings.json", "{}\n")
    write(project / "draft.md", "mine\n")
    job = worked(acm, standin, f"{making}; {SAVE} Made")
    assert "warnings" not in job
    assert name in git(project, "show", "--format=", "--name-only", job["branch"]).split()


@pytest.mark.parametrize("making", ["cp draft.md plan.md", "mv draft.md plan.md"])
def test_work_on_one_under_a_new_name_outlasts_a_cleaning(acm, standin, project, making):
    write(project / "draft.md", "mine\n")
    job = worked(acm, standin, making, f"echo more >> plan.md; {SAVE} Plan", "git clean -fdX")
    merged(acm, job["id"])
    assert (project / "plan.md").read_text() == "mine\nmore\n"


@pytest.mark.parametrize(
    "command",
    [
        "cd docs; rm -f *.orig",
        "mkdir old; mv docs/*.orig old",
        "find . -name '*.orig' -delete",
        "find . -name '*.orig' -exec rm {} +",
        """python3 -c "import os; os.remove('docs/plan.orig')" """,
    ],
)
def test_one_that_is_removed_on_purpose_stays_removed(acm, standin, project, command):
    write(project / "docs/plan.orig", "mine\n")
    job = worked(acm, standin, f"touch built; {command}")
    assert "warnings" not in job
    assert not Path(job["worktree"], "docs/plan.orig").exists()


@pytest.mark.parametrize("kind", ["file", "link"])
def test_a_folder_that_takes_the_place_of_one_is_the_jobs_work(acm, standin, project, kind):
    if kind == "file":
        write(project / "notes", "mine\n")
    else:
        (project / "notes").symlink_to("/mnt/notes")
    job = worked(acm, standin, f"rm notes; mkdir notes; echo Day 1 > notes/a.md; {SAVE} All")
    assert committed(project) == {"README.md", "notes/a.md"}
    merged(acm, job["id"])
    assert (project / "notes/a.md").read_text() == "Day 1\n"


def test_the_users_own_rules_decide_on_a_folder_in_the_place_of_one(acm, standin, project, home):
    write(home / ".config/git/ignore", "packages/\n")
    (project / "packages").symlink_to("/mnt/packages")
    worked(acm, standin, f"rm packages; mkdir packages; echo 1 > packages/a.js; {SAVE} All")
    assert committed(project) == {"README.md"}


INTO_FOLDER = "mv notes a; mkdir notes; mv a notes/all.md; echo more >> notes/all.md"
OUT_OF_FOLDER = "mv notes/all.md a; rm -r notes; mv a notes; echo more >> notes"


@pytest.mark.parametrize(
    "turns, name",
    [
        ([INTO_FOLDER], "notes/all.md"),
        (["echo more >> notes", f"{INTO_FOLDER}; {SAVE} All"], "notes/all.md"),
        ([INTO_FOLDER, OUT_OF_FOLDER, "true"], "notes"),
    ],
)
def test_one_that_moves_to_a_folder_of_its_own_name_stays_private(
    acm, standin, project, turns, name
):
    write(project / "notes", "a private diary\n")
    job = worked(acm, standin, *turns)
    assert committed(project) == {"README.md"}
    merged(acm, job["id"])
    assert (project / name).read_text().startswith("a private diary\nmore\n")


@pytest.mark.parametrize("making", ["mkdir -p docs/a.md; touch docs/a.md/b", "ln -s {} docs"])
def test_one_that_was_swept_away_is_not_put_where_something_else_is(
    acm, standin, project, tmp_path, making
):
    write(project / "docs/a.md", "mine\n")
    job = worked(acm, standin, f"git clean -fdxq; {making.format(tmp_path)}")
    assert not job.get("warnings")
    assert list(tmp_path.iterdir()) == []


def test_a_tracked_twin_of_one_may_be_committed_under_a_new_name(acm, standin, project):
    commit(project, {"env.example": "KEY=\n"})
    write(project / "prod.env", "KEY=\n")
    standin("claude", do.run("git mv env.example env.sample; git commit -qm Rename"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert git(project, "log", "-1", "--format=%s", job["branch"]) == "Rename"


def test_a_tracked_file_that_moves_with_one_is_committed(acm, standin, project):
    write(project / "draft.md", "mine\n")
    job = worked(acm, standin, "mkdir docs; mv *.md docs")
    assert git(project, "ls-tree", "-r", "--name-only", job["branch"]) == "docs/README.md"


def test_a_new_file_that_is_left_uncommitted_is_named_in_the_diff(acm, standin, project):
    write(project / "old.md", "mine\n")
    standin("claude", do.run("rm old.md; echo new > new.py"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert "new.py" in job["diff"]


@pytest.mark.parametrize(
    "command",
    [
        "git -C . clean -fdx",
        "git clean -fdx; echo '* remove [z-a]*' | sh -n",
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


@pytest.mark.parametrize("rules", [b"*.swp", b"\xef\xbb\xbf*.swp\r\n", b"# caf\xe9\n*.swp\n"])
def test_the_users_own_ignore_rules_still_hold_for_the_worker(acm, standin, project, home, rules):
    write(home / ".config/git/ignore", rules)
    write(project / "prod.env", "KEY=made-up\n")
    worker = standin("claude", do.run("touch a.swp b.md; git status --porcelain"))
    acm("delegate", "claude", "Work", "--worktree")
    assert worker.runs[0].ran[0]["output"].strip() == "?? b.md"


def test_an_edit_of_an_untracked_file_is_in_the_jobs_diff(acm, standin, project):
    write(project / "draft.md", "Day 1\n")
    standin("claude", do.edit("draft.md", "Day 1\nDay 2\n"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert job["files"] == ["draft.md"]
    assert job["diff"].splitlines() == [
        "It changed this untracked file of yours: draft.md",
        "@@ -1 +1,2 @@",
        " Day 1",
        "+Day 2",
    ]


def test_a_folder_in_the_place_of_a_moved_one_is_not_called_uncommitted(acm, standin, project):
    write(project / "prod.env", "KEY=made-up\n")
    job = worked(acm, standin, "mv prod.env keys", "rm keys; mkdir keys; echo a > keys/a.md")
    left_out = [line for line in job["diff"].splitlines() if "not committed" in line]
    assert [line.rpartition(": ")[2] for line in left_out] == ["keys/a.md"]


def test_the_users_global_exception_lets_no_untracked_file_into_git(acm, standin, project, home):
    write(home / ".config/git/ignore", "!*.env\n")
    write(project / "prod.env", "KEY=made-up\n")
    job = worked(acm, standin, "echo a > a.md")
    shell(job["worktree"], f"echo b > b.md; {SAVE} All")
    assert committed(project) == {"README.md", "a.md", "b.md"}
