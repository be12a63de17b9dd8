"""Merges of random edits in random repositories, stopped at random points."""

import json
import os
import random
import shutil
from pathlib import Path

from .faults import at_file_change, under
from .repos import commit, git, make_repo, write

STOPS = {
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


def stopped(acm, how, count, where=""):
    """The command line, stopped in one of the STOPS just before its `count`th change to a file."""
    action, lasting = STOPS[how]
    return under(acm, at_file_change(count, action, where, lasting))


def files_of(folder):
    """{name: (content, mode)} for all but .git. A link is (its target, None), and an empty folder (None, None)."""
    found = {}
    for top, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(top, name) for name in folders + names if name != ".git"):
            name = str(path.relative_to(folder))
            if path.is_symlink():
                found[name] = (os.readlink(path), None)
            elif path.is_file():
                found[name] = (path.read_bytes(), path.stat().st_mode & 0o777)
            elif not os.listdir(path):
                found[name] = EMPTY_FOLDER
    return found


def delegated(acm):
    """A finished job in a worktree, which the caller may then edit in the worker's place."""
    (job,) = acm.json("delegate", "codex", "Work", "--worktree")["jobs"]
    assert job["state"] == "done", job
    return job["id"], Path(job["worktree"])


class Trial:
    """One repository and one job. `expected` is what the user's files must be after the merge."""

    def __init__(self, acm, folder, seed):
        self.rng = random.Random(seed)
        self.ours = make_repo(folder, {".gitignore": "*.log\n"})
        self.acm = acm.using(cwd=folder)
        names = [
            f"{self.rng.choice(FOLDERS)}file{number}" for number in range(self.rng.randint(2, 9))
        ]
        self.populate(names)
        self.job, self.theirs = delegated(self.acm)
        self.model = shutil.copytree(
            folder, f"{folder}-model", ignore=shutil.ignore_patterns(".git")
        )
        self.has_conflict = False
        for name in names:
            self.rng.choice([self.both_edit] * 3 + self.job_edits())(name)
        if self.rng.random() < 0.15:
            self.conflict()
        for top, _, _ in os.walk(self.model, topdown=False):
            if not os.listdir(top):
                os.rmdir(top)
        self.expected = files_of(self.model)

    def populate(self, names):
        """Each file is committed, changed since, staged or untracked."""
        texts = {name: "".join(f"{name} line {line}\n" for line in range(12)) for name in names}
        commit(self.ours, {name: texts[name] for name in names[::2]})
        for name in names:
            ending = self.rng.choice(["", "uncommitted\n"])
            write(self.ours / name, texts[name] + ending).chmod(self.rng.choice([0o644, 0o600]))
            if self.rng.random() < 0.3:
                git(self.ours, "add", name)

    def job_edits(self):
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
        return Path(self.theirs, name), Path(self.model, name)

    def both_edit(self, name):
        for path in self.job_and_model(name):
            write(path, b"the job's\n" + path.read_bytes())
        for path in (self.ours / name, Path(self.model, name)):
            write(path, path.read_bytes() + b"the user's\n")

    def rewrite(self, name):
        content = self.rng.randbytes(self.rng.choice([0, 50, 70_000]))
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
        for path in self.job_and_model(name):
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)

    def link(self, name):
        for path in self.job_and_model(name):
            path.unlink()
            path.symlink_to("elsewhere")

    def nest(self, name):
        for path in self.job_and_model(name):
            path.unlink()
            write(path / "inner", "a folder now\n")

    def conflict(self):
        write(self.ours / "clash", "the user's\n")
        write(self.theirs / "clash", "the job's\n")
        self.has_conflict = True

    def play(self):
        """Stop the merge until it gets through. Returns how the files were found after each try."""
        before, work = files_of(self.ours), files_of(self.theirs)
        staged = git(self.ours, "ls-files", "--stage")
        found = []
        for attempt in range(4):
            how, count = self.rng.choice(list(STOPS)), self.rng.randint(1, 40)
            where = self.rng.choice([self.ours, self.ours, ""])
            acm = stopped(self.acm, how, count, where) if attempt < 3 else self.acm
            failed_calls = acm.run("job", self.job, "merge", code=None).stderr
            if self.rng.random() < 0.3:  # what puts things in order can be killed too
                stopped(self.acm, "SIGKILL", self.rng.randint(1, 8)).run("status", code=None)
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
        assert not self.has_conflict
        found = files_of(self.ours)
        if may_leave_folders:
            found = {name: file for name, file in found.items() if file != EMPTY_FOLDER}
        assert found == self.expected
        for name in (name for name in work if name.endswith(".log")):
            assert Path(job["worktree"], name).read_text() == "kept\n"
