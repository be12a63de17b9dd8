"""Merges of random edits in random repositories, stopped at random points."""

import json
import os
import random
import shutil
from pathlib import Path

from .faults import at_file_change, under
from .repos import commit, git, make_repo, write

STOPS = {  # name: (the line that stops acm, whether it also stops every later write)
    "error": (
        "print(event, file=sys.stderr); raise OSError(errno.EIO, 'Input/output error')",
        False,
    ),
    "full disk": (
        "print(event, file=sys.stderr); raise OSError(errno.ENOSPC, 'No space left on device')",
        True,
    ),
    "Ctrl-C": ("raise KeyboardInterrupt", False),
    "SIGKILL": ("os.kill(os.getpid(), signal.SIGKILL)", False),
}
FOLDERS = ["", "", "src/", "src/deep/", "a b/", "深い/"]
EMPTY_FOLDER = (None, None)
CONFLICT_CHANCE = 0.15
STAGING_CHANCE = 0.3
RECOVERY_KILL_CHANCE = 0.3
STOPPED_TRIES = 3  # before the one try that is left alone
LATEST_STOP = 40  # a merge is stopped within this many changes to files
LATEST_RECOVERY_KILL = 8  # and a recovery within this many
FEWEST_FILES = 2
MOST_FILES = 9
FILE_LINES = 12
FILE_MODES = (0o644, 0o600)
REWRITTEN_SIZES = (0, 50, 70_000)  # bytes
BOTH_EDIT_WEIGHT = 3  # how many times as often it comes as each of the job's own edits
PERMISSION_BITS = 0o777
READ_BITS = 0o444
READ_TO_RUN_SHIFT = 2  # from r to x, in rwx


def stopped(acm, how, count, where=""):
    """Return a Cli that is stopped, in one of the STOPS, before its `count`th change to a file."""
    action, lasting = STOPS[how]
    return under(acm, at_file_change(count, action, where, lasting))


def files_of(folder):
    """Return {name: (content, mode)} for all but .git.

    A link is (its target, None), and an empty folder is EMPTY_FOLDER.
    """
    found = {}
    for top, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for entry in folders + names:
            if entry == ".git":
                continue
            path = Path(top, entry)
            name = str(path.relative_to(folder))
            if path.is_symlink():
                found[name] = (os.readlink(path), None)
            elif path.is_file():
                found[name] = (path.read_bytes(), path.stat().st_mode & PERMISSION_BITS)
            elif not os.listdir(path):
                found[name] = EMPTY_FOLDER
    return found


def delegated(acm):
    """Return the id and worktree of a finished job, to be edited in the worker's place."""
    (job,) = acm.json("delegate", "codex", "Work", "--worktree")["jobs"]
    assert job["state"] == "done", job
    return job["id"], Path(job["worktree"])


def merged(acm, job):
    """Merge a job, and return its result."""
    (result,) = acm.json("job", job, "merge")["jobs"]
    assert result["merged"]
    return result


class Trial:
    """One repository and one job.

    `ours` is the user's folder and `theirs` the job's. Each edit that the merge must keep is also
    made in `model`, which gives `expected`: what the user's files must be after the merge.
    """

    def __init__(self, acm, folder, seed):
        self.rng = random.Random(seed)
        self.ours = make_repo(folder, {".gitignore": "*.log\n"})
        self.acm = acm.using(cwd=folder)
        count = self.rng.randint(FEWEST_FILES, MOST_FILES)
        names = [f"{self.rng.choice(FOLDERS)}file{number}" for number in range(count)]
        self.populate(names)
        self.job, self.theirs = delegated(self.acm)
        without_git = shutil.ignore_patterns(".git")
        self.model = shutil.copytree(folder, f"{folder}-model", ignore=without_git)
        self.has_conflict = False
        for name in names:
            edit = self.rng.choice([self.both_edit] * BOTH_EDIT_WEIGHT + self.job_edits())
            edit(name)
        if self.rng.random() < CONFLICT_CHANCE:
            self.conflict()
        for top, _, _ in os.walk(self.model, topdown=False):
            if not os.listdir(top):
                os.rmdir(top)
        self.expected = files_of(self.model)

    def populate(self, names):
        """Write the user's files, each of them committed, changed since, staged or untracked."""
        texts = {}
        for name in names:
            texts[name] = "".join(f"{name} line {line}\n" for line in range(FILE_LINES))
        commit(self.ours, {name: texts[name] for name in names[::2]})
        for name in names:
            ending = self.rng.choice(["", "uncommitted\n"])
            path = write(self.ours / name, texts[name] + ending)
            path.chmod(self.rng.choice(FILE_MODES))
            if self.rng.random() < STAGING_CHANCE:
                git(self.ours, "add", name)

    def job_edits(self):
        """Return the edits that the job alone makes. Each takes a file's name."""
        return [
            self.rewrite,
            self.delete,
            self.add,
            self.add_ignored,
            self.make_program,
            self.link,
            self.nest,
        ]

    def job_and_model(self, name):
        """Return a file's path in the job's worktree, and its path in the model."""
        return Path(self.theirs, name), Path(self.model, name)

    def both_edit(self, name):
        """Let the job add a first line to a file, and the user a last one."""
        for path in self.job_and_model(name):
            write(path, b"the job's\n" + path.read_bytes())
        for path in (self.ours / name, Path(self.model, name)):
            write(path, path.read_bytes() + b"the user's\n")

    def rewrite(self, name):
        content = self.rng.randbytes(self.rng.choice(REWRITTEN_SIZES))
        for path in self.job_and_model(name):
            write(path, content)

    def delete(self, name):
        for path in self.job_and_model(name):
            path.unlink()

    def add(self, name):
        for path in self.job_and_model(f"{name}-new/inner/more"):
            write(path, f"new beside {name}\n")

    def add_ignored(self, name):
        write(self.theirs / f"{name}.log", "kept\n")

    def make_program(self, name):
        """Let whoever may read a file run it."""
        for path in self.job_and_model(name):
            mode = path.stat().st_mode
            run_bits = (mode & READ_BITS) >> READ_TO_RUN_SHIFT
            path.chmod(mode | run_bits)

    def link(self, name):
        for path in self.job_and_model(name):
            path.unlink()
            path.symlink_to("elsewhere")

    def nest(self, name):
        """Turn a file into a folder."""
        for path in self.job_and_model(name):
            path.unlink()
            write(path / "inner", "a folder now\n")

    def conflict(self):
        """Let the user and the job each make a different file of the same name."""
        write(self.ours / "clash", "the user's\n")
        write(self.theirs / "clash", "the job's\n")
        self.has_conflict = True

    def play(self):
        """Stop the merge until it gets through, and return how each try left the files."""
        before = files_of(self.ours)
        work = files_of(self.theirs)
        staged = git(self.ours, "ls-files", "--stage")
        found = []
        for attempt in range(STOPPED_TRIES + 1):
            how = self.rng.choice(list(STOPS))
            count = self.rng.randint(1, LATEST_STOP)
            where = self.rng.choice([self.ours, self.ours, ""])
            acm = stopped(self.acm, how, count, where) if attempt < STOPPED_TRIES else self.acm
            failed_calls = acm.run("job", self.job, "merge", code=None).stderr
            if self.rng.random() < RECOVERY_KILL_CHANCE:
                kill_at = self.rng.randint(1, LATEST_RECOVERY_KILL)
                stopped(self.acm, "SIGKILL", kill_at).run("status", code=None)
            (job,) = json.loads(self.acm("status"))["jobs"]
            assert git(self.ours, "ls-files", "--stage") == staged
            if job.get("merged"):
                self.check_merged(job, work, may_leave_folders="os.rmdir" in failed_calls)
                return [*found, "merged"]
            assert files_of(self.ours) == before, (how, count)
            assert files_of(self.theirs) == work, (how, count)
            found.append("unchanged")
        assert self.has_conflict
        return found

    def check_merged(self, job, work, may_leave_folders):
        """Assert that the user has the expected files, and the worktree still its ignored ones."""
        assert not self.has_conflict
        found = files_of(self.ours)
        if may_leave_folders:
            found = {name: file for name, file in found.items() if file != EMPTY_FOLDER}
        assert found == self.expected
        for name in work:
            if name.endswith(".log"):
                assert Path(job["worktree"], name).read_text() == "kept\n"
