"""What a merge carries over, and what it keeps and names, where git's own view would miss it."""

import shutil
from pathlib import Path

import pytest

from support import standin as do
from support.merging import delegated, files_of, merged
from support.repos import commit, git, make_repo, write

LINES = "".join(f"line {number}\n" for number in range(20))
LOCAL = ("-c", "protocol.file.allow=always")


@pytest.fixture(autouse=True)
def idle_worker(standin):
    standin("codex")


def assert_kept(acm, job, theirs, words):
    result = merged(acm, job)
    assert [words in line for line in result["kept"]] == [True], result
    assert result["worktree"] == str(theirs)
    assert theirs.is_dir()
    assert words in acm("job", job, "merge")


@pytest.fixture
def submodule(project, tmp_path):
    git(
        project,
        *LOCAL,
        "submodule",
        "--quiet",
        "add",
        make_repo(tmp_path / "library", {"lib.c": LINES}),
        "vendor",
    )
    commit(project, {})


# What is merged


def test_an_edit_in_a_submodule_is_merged_with_the_users(acm, project, submodule):
    job, theirs = delegated(acm)
    git(theirs, *LOCAL, "submodule", "--quiet", "update", "--init")
    write(theirs / "vendor/lib.c", LINES + "the job's\n")
    write(project / "vendor/lib.c", "the user's\n" + LINES)
    assert "kept" not in merged(acm, job)
    assert (project / "vendor/lib.c").read_text() == f"the user's\n{LINES}the job's\n"
    assert not theirs.exists()


def test_a_submodule_that_the_job_never_fetched_is_left_alone(acm, project, submodule):
    before = files_of(project)
    assert "kept" not in merged(acm, delegated(acm)[0])
    assert files_of(project) == before


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_the_index_hides_is_merged(acm, project, flag):
    job, theirs = delegated(acm)
    git(theirs, "update-index", flag, "README.md")
    write(theirs / "README.md", "hidden\n")
    merged(acm, job)
    assert (project / "README.md").read_text() == "hidden\n"


def test_what_a_filter_strips_is_kept_on_both_sides(acm, project):
    git(project, "config", "filter.notebook.clean", "sed /^OUT/d")
    commit(project, {".gitattributes": "*.nb filter=notebook\n", "fares.nb": LINES})
    write(project / "fares.nb", LINES + "OUT the user's\n")
    job, theirs = delegated(acm)
    write(theirs / "fares.nb", "OUT the job's\n" + LINES)
    merged(acm, job)
    assert (project / "fares.nb").read_text() == f"OUT the job's\n{LINES}OUT the user's\n"


def test_the_users_line_ends_stay_where_a_checkout_converts_them(acm, project):
    git(project, "config", "core.autocrlf", "true")
    commit(project, {"plan.md": LINES, "old.md": LINES})
    job, theirs = delegated(acm)
    write(theirs / "plan.md", (theirs / "plan.md").read_bytes() + b"more\r\n")
    (theirs / "old.md").unlink()
    merged(acm, job)
    assert (project / "plan.md").read_bytes() == f"{LINES}more\n".encode()
    assert not (project / "old.md").exists()


def test_a_sparse_checkout_gains_a_new_folder_and_stays_sparse(acm, project):
    commit(project, {"in/a.md": "a\n", "out/b.md": "b\n"})
    git(project, "sparse-checkout", "set", "in")
    job, theirs = delegated(acm)
    write(theirs / "new/c.md", "c\n")
    merged(acm, job)
    assert sorted(files_of(project)) == ["README.md", "in/a.md", "new/c.md"]


def test_an_edit_outside_the_users_sparse_checkout_is_merged_and_a_deletion_named(acm, project):
    commit(project, {"in/a.md": "a\n", "out/b.md": "b\n", "out/c.md": "c\n"})
    git(project, "sparse-checkout", "set", "in")
    job, theirs = delegated(acm)
    git(theirs, "sparse-checkout", "add", "out")
    write(theirs / "out/b.md", "b\nmore\n")
    (theirs / "out/c.md").unlink()
    assert_kept(acm, job, theirs, "deletion of out/c.md")
    assert (project / "out/b.md").read_text() == "b\nmore\n"


def test_a_job_sees_and_edits_the_users_nested_repository(acm, project):
    git(write(project / "scratch/idea.md", "idea\n").parent, "init", "--quiet")
    job, theirs = delegated(acm)
    write(theirs / "scratch/idea.md", (theirs / "scratch/idea.md").read_text() + "more\n")
    assert "kept" not in merged(acm, job)
    assert (project / "scratch/idea.md").read_text() == "idea\nmore\n"


def test_a_worker_that_went_to_another_branch_does_not_undo_uncommitted_work(acm, project):
    write(project / "README.md", "uncommitted\n")
    job, theirs = delegated(acm)
    git(theirs, "switch", "--quiet", "--create", "fresh", "main")
    commit(theirs, {"plan.md": "Day 1\n"})
    assert_kept(acm, job, theirs, "its own README.md")
    assert [(project / name).read_text() for name in ("README.md", "plan.md")] == [
        "uncommitted\n",
        "Day 1\n",
    ]


@pytest.mark.parametrize("was_committed", [True, False])
def test_what_a_worker_takes_out_by_amending_its_first_commit_is_merged(
    acm, project, was_committed
):
    commit(project, {"plan.md": LINES})
    write(project / "plan.md", f"DEBUG\n{LINES}")
    if was_committed:
        commit(project, {})
    job, theirs = delegated(acm)
    write(theirs / "plan.md", f"{LINES}more\n")
    git(theirs, "commit", "--quiet", "--all", "--amend", "--no-edit")
    assert "kept" not in merged(acm, job)
    assert (project / "plan.md").read_text() == f"{LINES}more\n"


def test_a_job_is_not_merged_into_its_own_worktree(acm, project):
    job, theirs = delegated(acm)
    write(theirs / "plan.md", "Day 1\n")
    assert str(project) in acm.using(cwd=theirs).json("job", job, "merge", code=1)["message"]
    merged(acm, job)
    assert (project / "plan.md").read_text() == "Day 1\n"


def test_a_job_goes_on_and_is_merged_after_its_repository_has_moved(
    acm, standin, project, tmp_path
):
    standin("codex", do.edit("plan.md")).then(do.edit("hotel.md"))
    job, _ = delegated(acm)
    moved = acm.using(cwd=project.rename(tmp_path / "moved"))
    assert moved.json("job", job, "reply", "And a hotel")["jobs"][0]["state"] == "done"
    merged(moved, job)
    assert git(moved.cwd, "status", "--porcelain").split() == ["??", "hotel.md", "??", "plan.md"]


def test_a_job_whose_repository_was_cloned_anew_keeps_its_files_until_it_is_forgotten(
    acm, standin, project, tmp_path
):
    standin("codex", do.edit("plan.md", "Day 1\n"))
    origin = make_repo(tmp_path / "origin")
    git(project, "remote", "add", "origin", origin)
    job, theirs = delegated(acm)
    shutil.rmtree(project)
    git(tmp_path, "clone", "--quiet", origin, project)
    assert f"`acm forget {job}`" in acm.run("job", job, "merge", code=1).stderr
    assert (theirs / "plan.md").read_text() == "Day 1\n"
    acm("forget", job, "--yes")
    assert not theirs.exists()


def test_a_job_is_forgotten_with_its_branch_after_its_repository_has_moved(acm, project, tmp_path):
    job, _ = delegated(acm)
    moved = project.rename(tmp_path / "moved")
    acm.using(cwd=moved)("forget", job, "--yes")
    assert job not in git(moved, "branch") + git(moved, "worktree", "list")


def test_a_project_is_forgotten_with_its_jobs_branches_from_the_home_folder(acm, project, home):
    job, theirs = delegated(acm)
    acm.using(cwd=home)("forget", project, "--yes")
    assert not theirs.exists()
    assert job not in git(project, "branch")


def test_nothing_is_written_through_a_link_in_a_folders_place(acm, project, tmp_path):
    job, theirs = delegated(acm)
    write(theirs / "docs/plan.md", "Day 1\n")
    (project / "docs").symlink_to(tmp_path)
    assert "docs/plan.md" in acm.json("job", job, "merge", code=1)["message"]
    assert not (tmp_path / "plan.md").exists()


def test_a_job_of_format_1_is_merged(acm, project):
    """Its first commit holds the user's untracked files, and there is no copy of them."""
    write(project / "draft.md", LINES)
    git(project, "add", "draft.md")
    job, theirs = delegated(acm)
    git(project, "reset", "--quiet")
    shutil.rmtree(theirs.with_suffix(".start"))
    write(theirs / "draft.md", LINES + "the job's\n")
    merged(acm, job)
    assert (project / "draft.md").read_text() == LINES + "the job's\n"


# What is kept and named


def test_ignored_files_that_the_job_made_are_kept_but_caches_are_not_a_reason(acm, project):
    commit(project, {".gitignore": "build/\n__pycache__/\n.cache/\n"})
    job, theirs = delegated(acm)
    for name in ("build/report.html", "src/__pycache__/a.pyc", ".cache/CACHEDIR.TAG", "plan.md"):
        write(theirs / name, "made\n")
    assert_kept(acm, job, theirs, "build/")
    assert sorted(files_of(project)) == [".gitignore", "README.md", "plan.md"]


def test_commits_in_a_submodule_are_kept(acm, project, submodule):
    job, theirs = delegated(acm)
    git(theirs, *LOCAL, "submodule", "--quiet", "update", "--init")
    commit(theirs / "vendor", {"lib.c": "mended\n"})
    assert_kept(acm, job, theirs, "repository vendor")
    assert (project / "vendor/lib.c").read_text() == "mended\n"


@pytest.mark.parametrize("then", ["update", "deinit --force vendor"])
def test_commits_in_a_submodule_are_kept_though_its_checkout_has_left_them(acm, submodule, then):
    job, theirs = delegated(acm)
    git(theirs, *LOCAL, "submodule", "--quiet", "update", "--init")
    commit(theirs / "vendor", {"lib.c": "mended\n"})
    git(theirs, "submodule", "--quiet", *then.split())
    assert_kept(acm, job, theirs, "repository vendor")


def test_a_submodule_that_was_set_to_another_commit_is_named(acm, submodule):
    job, theirs = delegated(acm)
    git(theirs, "update-index", "--cacheinfo", f"160000,{'1' * 40},vendor")
    assert_kept(acm, job, theirs, "submodule vendor")


@pytest.mark.parametrize("switch", ["", "--create side", "--detach"])
def test_what_the_worker_stashed_is_named(acm, switch):
    job, theirs = delegated(acm)
    if switch:
        git(theirs, "switch", "--quiet", *switch.split())
    write(theirs / "README.md", "set aside\n")
    git(theirs, "stash", "--quiet")
    assert_kept(acm, job, theirs, "stash@{0}")


def test_a_stash_is_named_though_an_older_git_left_out_the_start_of_its_branch(acm):
    job, theirs = delegated(acm)
    write(theirs / "README.md", "set aside\n")
    git(
        theirs,
        "stash",
        "store",
        "--message",
        f"WIP on {job}: Start",
        git(theirs, "stash", "create"),
    )
    assert_kept(acm, job, theirs, "stash@{0}")


@pytest.mark.parametrize(
    "name, then", [("README.md", "echo final > README.md"), ("new plan.md", "rm 'new plan.md'")]
)
def test_a_version_that_the_worker_only_staged_is_kept(acm, standin, name, then):
    standin("claude", do.run(f"echo staged > '{name}'; git add .; {then}; echo more > other.md"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    theirs = Path(job["worktree"])
    assert_kept(acm, job["id"], theirs, f"the version of {name} that it staged")
    assert git(theirs, "show", f":{name}") == "staged"


def test_a_file_that_was_moved_with_git_and_then_edited_is_no_reason_to_keep_a_worktree(
    acm, standin
):
    standin("claude", do.run("git mv README.md GUIDE.md; echo more >> GUIDE.md"))
    (job,) = acm.json("delegate", "claude", "Work", "--worktree")["jobs"]
    assert "worktree" not in merged(acm, job["id"])


def test_a_new_repositorys_files_are_merged_and_its_commits_kept(acm, project):
    job, theirs = delegated(acm)
    make_repo(theirs / "web", {"app.js": "app\n"})
    assert_kept(acm, job, theirs, "repository web")
    assert (project / "web/app.js").read_text() == "app\n"


@pytest.mark.parametrize(
    "where", [(), ("--create", "side"), ("--detach",)], ids=["own", "other", "none"]
)
def test_commits_on_a_branch_that_the_worker_left_are_kept(acm, where):
    job, theirs = delegated(acm)
    if where:
        git(theirs, "switch", "--quiet", *where)
    commit(theirs, {"plan.md": "Day 1\n"})
    left = git(theirs, "rev-parse", "HEAD")
    git(theirs, "switch", "--quiet", "--detach", "main")
    assert_kept(acm, job, theirs, left[:12])


def test_a_commit_that_the_worker_put_on_a_branch_and_took_off_its_own_is_named(acm):
    job, theirs = delegated(acm)
    commit(theirs, {"plan.md": "Day 1\n"})
    git(theirs, "branch", "side")
    git(theirs, "reset", "--quiet", "--hard", "HEAD~")
    assert_kept(acm, job, theirs, git(theirs, "rev-parse", "side")[:12])


def test_an_amended_commit_is_no_reason_to_keep_a_worktree(acm):
    job, theirs = delegated(acm)
    commit(theirs, {"plan.md": "Day 1\n"})
    git(theirs, "commit", "--quiet", "--amend", "--message", "Plan")
    assert "worktree" not in merged(acm, job)


def test_a_copy_is_kept_of_an_untracked_file_that_the_job_deleted(acm, project):
    write(project / "prod.env", "the only copy\n")
    job, theirs = delegated(acm)
    git(theirs, "clean", "--force", "-x")
    (notice,) = merged(acm, job)["kept"]
    assert not (project / "prod.env").exists()
    assert Path(notice.partition(": see ")[2], "prod.env").read_text() == "the only copy\n"


# Unmerged work is named


def test_a_restore_keeps_and_names_unmerged_work(acm, project):
    backup = acm.json("backup")["path"]
    job, theirs = delegated(acm)
    write(theirs / "plan.md", "Day 1\n")
    assert f"{job} (in {theirs})" in acm("restore", backup)
    merged(acm, job)
    assert (project / "plan.md").exists()


def test_removing_acm_names_unmerged_work(acm):
    job, theirs = delegated(acm)
    assert f"{job} (in {theirs})" in acm("setup", "--remove")


@pytest.mark.parametrize("target", ["job", "project"])
def test_forget_names_the_unmerged_work_before_it_asks(acm, target):
    job, theirs = delegated(acm)
    target = job if target == "job" else target
    assert str(theirs) in acm.run("forget", target, stdin="n\n", code=1).stderr
    assert theirs.exists()
    assert str(theirs) in acm("forget", target, "--yes")
    assert list(theirs.parent.iterdir()) == []
