"""Files and git repositories."""

import subprocess
from pathlib import Path


def git(folder, *args):
    """Run git in `folder` and return its output, stripped."""
    done = subprocess.run(
        ["git", *map(str, args)], cwd=folder, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write(path, content):
    """Write text (as UTF-8, newlines untouched) or bytes, making the folders on the way."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def commit(folder, files, message="Change files"):
    """Write `files` ({relative path: content}) and commit everything in the tree."""
    for name, content in files.items():
        write(folder / name, content)
    git(folder, "add", "--all")
    git(
        folder,
        "-c",
        "maintenance.auto=false",
        "commit",
        "--quiet",
        "--allow-empty",
        "--message",
        message,
    )


def make_repo(folder, files=None):
    """A repository on the branch main, with one commit."""
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet", "--initial-branch=main")
    commit(folder, {"README.md": "# Trip\n"} if files is None else files, "Start")
    return folder


def snapshot(folder):
    """{relative path: bytes} of every file under `folder`."""
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }
