"""Notes as the command line shows them, and the CONTEXT.md and clones that carry them."""

import json

from .repos import commit, git, make_repo, write

CONTEXT = ".context/CONTEXT.md"


def remember(acm, text, *flags):
    """Add a long note, and return its id."""
    return acm.json("note", "-", "--tier", "long", *flags, stdin=text)["id"]


def notes(acm, *flags):
    """Return {id: note} of what `acm notes` lists."""
    return {note["id"]: note for note in acm.json("notes", *flags).get("notes", [])}


def texts(acm):
    """Return the live notes' texts, sorted."""
    return sorted(note["text"] for note in notes(acm).values())


def entry(text, at="2026-05-23T18:42:33.182Z", **fields):
    """Return an entry as openmem writes it, with any further fields."""
    fields = {"agent": "claude"} | fields
    pairs = [f"{key}: {value}" for key, value in fields.items()]
    comment = " | ".join([at, *pairs])
    heading = f"## {fields['section']}\n\n" if "section" in fields else ""
    return f"\n<!-- ctx: {comment} -->\n{heading}{text}\n"


def append(path, text):
    before = path.read_bytes() if path.exists() else b""
    write(path, before + text.encode())


def replace(path, old, new):
    """Replace a text in a file, which must hold it."""
    assert old.encode() in path.read_bytes()
    write(path, path.read_bytes().replace(old.encode(), new.encode()))


def hook(acm, event, chat="0c1f7a52-5d0e-4c6b-9a53-7e1d2b8f4a60"):
    """Run one of Claude Code's hooks and return what it printed."""
    payload = {"session_id": chat, "cwd": str(acm.cwd), "source": "startup"}
    done = acm.run("hook", event, "--harness", "claude", stdin=json.dumps(payload))
    assert not done.stderr, done.stderr
    return done.stdout


def other_project(acm, name="other"):
    """Return the command line in a new repository beside this one."""
    return acm.using(cwd=make_repo(acm.cwd.parent / name))


def other_machine(acm, origin, name):
    """Return the command line in a new clone of `origin`, with a state folder of its own."""
    git(origin.parent, "clone", "--quiet", origin, name)
    return acm.using(cwd=origin.parent / name, env={"ACM_HOME": origin.parent / f"{name}-state"})


def exchange(*clones, how="--no-rebase"):
    """Commit, merge and push in each clone, then pull in all. A conflict fails the test."""
    for clone in clones:
        commit(clone.cwd, {})
        git(clone.cwd, "pull", "--quiet", "--no-edit", how)
        git(clone.cwd, "push", "--quiet")
    for clone in clones:
        git(clone.cwd, "pull", "--quiet", "--ff-only")
