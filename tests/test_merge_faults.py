"""A merge is all or nothing, however it is stopped."""

import shutil
import signal

import pytest

from support.faults import UNPRIVILEGED, at_file_change, full_disk, under
from support.merging import Trial, delegated, files_of, stopped
from support.repos import commit, git, write
from support.sandbox import until

LINES = "".join(f"line {number}\n" for number in range(20))


@pytest.fixture
def job(acm, standin, project):
    """A job that changed views.py, added to a folder and deleted a file.

    The user has edited views.py since.
    """
    standin("codex")
    commit(project, {"views.py": LINES, "migrations/1.py": "one\n", "old.py": "old\n"})
    job, theirs = delegated(acm)
    write(theirs / "views.py", LINES + "the job's\n")
    write(theirs / "migrations/2.py", "two\n" * 100_000)
    (theirs / "old.py").unlink()
    write(project / "views.py", "the user's\n" + LINES)
    return job


def assert_merges(acm, project, job):
    assert acm.json("job", job, "merge")["jobs"][0]["merged"]
    assert sorted(files_of(project)) == [
        "README.md",
        "migrations/1.py",
        "migrations/2.py",
        "views.py",
    ]
    assert (project / "views.py").read_text() == f"the user's\n{LINES}the job's\n"


@pytest.mark.parametrize("seed", range(8))
def test_random_merges_lose_no_byte_of_either_side(acm, standin, tmp_path, seed):
    standin("codex")
    assert Trial(acm, tmp_path / "repository", seed).play()


@pytest.mark.parametrize("fault", [UNPRIVILEGED, full_disk(200_000)], ids=["unwritable", "full"])
def test_a_file_that_cannot_be_written_is_named_and_nothing_changes(acm, project, job, fault):
    (project / "migrations").chmod(0o555)
    before = files_of(project)
    message = under(acm, fault).json("job", job, "merge", code=1)["message"]
    assert "migrations/2.py" in message
    assert "Nothing was changed" in message
    assert files_of(project) == before
    (project / "migrations").chmod(0o755)
    assert_merges(acm, project, job)


def test_an_emptied_folder_that_cannot_be_removed_does_not_hold_up_the_merge(acm, standin, project):
    standin("codex")
    commit(project, {"src/old/a.py": "a\n"})
    job, theirs = delegated(acm)
    (theirs / "src/old/a.py").unlink()
    (project / "src").chmod(0o555)
    assert under(acm, UNPRIVILEGED).json("job", job, "merge")["jobs"][0]["merged"]
    assert sorted(files_of(project)) == ["README.md", "src/old"]
    assert "problems" not in acm.json("notes")


@pytest.mark.parametrize("how", ["error", "Ctrl-C"])
def test_a_merge_that_is_stopped_between_two_renames_puts_the_file_back_itself(
    acm, project, job, how
):
    before = files_of(project)
    assert stopped(acm, how, 2, project / "views.py").run("job", job, "merge", code=None).returncode
    assert files_of(project) == before


@pytest.mark.parametrize("command", ["notes", "config"])
def test_after_a_kill_the_next_command_takes_the_merge_back_and_says_so(acm, project, job, command):
    before = files_of(project)
    stopped(acm, "SIGKILL", 2, project / "views.py").run("job", job, "merge", code=-signal.SIGKILL)
    assert not (project / "views.py").exists()
    assert acm.json(command)["problems"] == [
        f"The merge of {job} was cut off, and is now taken back."
    ]
    assert files_of(project) == before
    assert_merges(acm, project, job)


def test_a_file_that_the_user_saved_after_a_kill_is_kept_beside_its_original(acm, project, job):
    stopped(acm, "SIGKILL", 2, project / "views.py").run("job", job, "merge", code=-signal.SIGKILL)
    write(project / "views.py", "saved from the editor\n")
    notice = acm.json("notes")["problems"][0]
    (original,) = project.glob("views.py.*")
    assert str(original) in notice
    assert original.read_text() == "the user's\n" + LINES
    assert (project / "views.py").read_text() == "saved from the editor\n"


@pytest.mark.parametrize("count", [1, 2], ids=["before it is moved", "while it is away"])
def test_a_file_that_the_user_saves_during_the_merge_is_a_conflict(acm, project, job, count):
    path = project / "views.py"
    if count == 1:
        fault = at_file_change(1, f"os.system('echo typed >> {path}')", path)
    else:  # its folder is made sure of between the two renames
        fault = at_file_change(1, f"os.system('echo typed >> {path}')", f"'{project}', 511")
    refusal = under(acm, fault).json("job", job, "merge", code=1)
    assert refusal["error"] == "conflict"
    assert path.read_text().endswith("typed\n")
    assert any(file.read_text().startswith("the user's") for file in project.glob("views.py*"))
    assert (project / "old.py").exists()
    assert not (project / "migrations/2.py").exists()


def test_another_command_leaves_a_merge_that_is_under_way_alone(acm, project, job, tmp_path):
    pause = (
        f"os.system('touch {tmp_path}/paused; while [ -e {tmp_path}/paused ]; do sleep 0.05; done')"
    )
    with under(acm, at_file_change(2, pause, project / "views.py")).start(
        "job", job, "merge"
    ) as merging:
        until((tmp_path / "paused").exists)
        result = acm.json("notes")
        (tmp_path / "paused").unlink()
    assert "problems" not in result
    assert merging.returncode == 0
    assert_merges(acm, project, job)


@pytest.mark.parametrize("kind", ["folder to file", "link to folder"])
def test_a_change_of_kind_is_whole_at_whatever_step_it_is_killed(acm, standin, project, kind):
    standin("codex")
    (project / "alias").symlink_to("real")
    commit(project, {"real/a.md": "a\n", "docs/deep/b.md": "b\n"})
    job, theirs = delegated(acm)
    if kind == "folder to file":
        shutil.rmtree(theirs / "docs")
        write(theirs / "docs", "one file\n")
    else:
        (theirs / "alias").unlink()
        shutil.copytree(theirs / "real", theirs / "alias")
    before, after = files_of(project), files_of(theirs)
    for count in range(1, 30):
        stopped(acm, "SIGKILL", count, project).run("job", job, "merge", code=None)
        if acm.json("status")["jobs"][0].get("merged"):
            break
        assert files_of(project) == before
    assert count > 3
    assert files_of(project) == after


@pytest.mark.parametrize("command", ["status", "log", "rev-list", "stash"])
def test_a_git_that_fails_is_not_taken_to_have_found_nothing(
    acm, project, job, sandbox, tmp_path, command
):
    failing = (
        f'#!/bin/sh\ncase " $* " in *" {command} "*) exit 1;; esac\nexec {sandbox.bin}/git "$@"\n'
    )
    write(tmp_path / "git", failing).chmod(0o755)
    before = files_of(project)
    refusal = acm.using(env={"PATH": f"{tmp_path}:{sandbox.bin}"}).json("job", job, "merge", code=1)
    assert f"git {command} failed" in refusal["message"]
    assert files_of(project) == before


def test_a_checkout_that_was_cut_off_is_not_taken_for_deletions(acm, standin, project):
    standin("codex")
    job, theirs = delegated(acm)
    (theirs / "README.md").unlink()
    theirs.with_suffix(".start").joinpath("opened").unlink()
    acm("job", job, "merge")
    assert git(project, "status", "--porcelain") == ""
