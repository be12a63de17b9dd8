"""Files and git repositories."""

import subprocess
from pathlib import Path


def git(folder, *args):
    """Run git in `folder` and return its output, stripped."""
    command = ["git", *map(str, args)]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write(path, content):
    """Write text (as UTF-8, newlines untouched) or bytes, making folders, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def commit(folder, files, message="Change files"):
    """Write `files` ({relative path: content}) and commit everything in the tree."""
    for name, content in files.items():
        write(folder / name, content)
    git(folder, "add", "--all")
    options = ["--quiet", "--allow-empty", "--message", message]
    git(folder, "-c", "maintenance.auto=false", "commit", *options)


def make_repo(folder, files=None):
    """Make a repository on the branch main, with one commit, and return its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet", "--initial-branch=main")
    commit(folder, {"README.md": "# Trip\n"} if files is None else files, "Start")
    return folder


def snapshot(folder):
    """Return {relative path: bytes} of every file under `folder`."""
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }
