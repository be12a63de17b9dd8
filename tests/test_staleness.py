"""A note turns stale when a file that it mentions changes."""

import os

import pytest

from support.repos import commit, git, write

FILES = [
    *(
        "src/app.py",
        "src/util.py",
        "web/util.py",
        "docs/my plan.md",
        "docs/行程.md",
        "Makefile",
        ".env.example",
    ),
    *("bin/deploy", "web/[id]/page.tsx", "web/(shop)/page.tsx"),
]


@pytest.fixture
def codex(connect, project):
    commit(project, dict.fromkeys(FILES, "before"))
    return connect("codex")


def stale(client, **arguments):
    return {
        one["id"]: one["files"]
        for one in client.call("context", full=True, **arguments).get("stale", ())
    }


def test_a_search_says_which_of_its_notes_are_stale(acm, codex, project, home):
    changed = codex.call("note_add", text="Routes are in src/app.py")["id"]
    same = codex.call("note_add", text="Routes are built by the Makefile")["id"]
    write(project / "src/app.py", "after")
    hits = codex.call("note_search", query="routes")["hits"]
    assert {hit["id"]: hit.get("stale") for hit in hits} == {changed: ["src/app.py"], same: None}
    assert f"stale: src/app.py changed · `acm read {changed}`" in acm("search", "routes")
    assert changed in acm.using(cwd=home)("search", "routes")


def test_the_ways_to_mention_a_file(codex, project):
    mentions = {
        "Routes are in src/app.py.": ["src/app.py"],
        "Routes are in app.py, at the top": ["src/app.py"],
        "See (./src/app.py:12)": ["src/app.py"],
        "See [the routes](src/app.py#L12)": ["src/app.py"],
        "**app.py**'s routes": ["src/app.py"],
        f"See {project}/src/app.py": ["src/app.py"],
        "路由在app.py里": ["src/app.py"],
        "Days are in 行程.md": ["docs/行程.md"],
        "Days are in `docs/my plan.md`": ["docs/my plan.md"],
        "The Makefile needs tabs": ["Makefile"],
        "Copy .env.example first": [".env.example"],
        "Run bin/deploy": ["bin/deploy"],
        "The page is web/[id]/page.tsx.": ["web/[id]/page.tsx"],
        "The shop (see web/(shop)/page.tsx) is static": ["web/(shop)/page.tsx"],
        "web/util.py copies src/util.py": ["src/util.py", "web/util.py"],
        "There are two of util.py": [],
        "myapp.py and lib/app.py are still to write": [],
        "We deploy the app from src": [],
    }
    notes = {text: codex.call("note_add", text=text)["id"] for text in mentions}
    assert stale(codex) == {}
    for name in FILES:
        write(project / name, "after")
    now = stale(codex)
    assert {text: sorted(now.get(note, ())) for text, note in notes.items()} == mentions


def test_only_content_counts(codex, project):
    note, path = (
        codex.call("note_add", text="Routes are in src/app.py")["id"],
        project / "src/app.py",
    )
    before = path.stat()
    os.utime(path, (1, 1))
    path.chmod(0o755)
    write(project / "src/util.py", "after")
    assert stale(codex) == {}
    write(path, "BEFORE")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stale(codex) == {note: ["src/app.py"]}
    write(path, "before")
    assert stale(codex) == {}


@pytest.mark.parametrize(
    "becomes", [lambda _: None, os.mkdir, os.mkfifo], ids=["nothing", "folder", "fifo"]
)
def test_a_deleted_file_makes_its_note_stale(codex, project, becomes):
    note = codex.call("note_add", text="Routes are in app.py")["id"]
    (project / "src/app.py").unlink()
    becomes(project / "src/app.py")
    assert stale(codex) == {note: ["src/app.py"]}
    codex.call("note_mark", id=note, as_="confirmed")
    assert stale(codex) == {}


def test_a_stale_note_stays_and_is_flagged_until_it_is_confirmed(codex, connect, acm, project):
    note, claude = codex.call("note_add", text="Routes are in src/app.py")["id"], connect("claude")
    codex.call("note_add", text="Use tabs")
    claude.call("context")
    write(project / "src/app.py", "after")
    assert claude.call("context")["stale"] == [{"id": note, "files": ["src/app.py"]}]
    assert claude.call("read", id=note)["stale"] == ["src/app.py"]
    assert [one["id"] for one in acm.json("notes", "--stale")["notes"]] == [note]
    claude.call("note_mark", id=note, as_="useful")
    assert note in stale(codex)
    claude.call("note_mark", id=note, as_="confirmed")
    assert stale(codex) == {}
    write(project / "src/app.py", "later")
    assert note in stale(codex)


def test_replacing_or_retracting_a_note_ends_its_staleness(codex, project):
    replaced, retracted = (
        codex.call("note_add", text=f"{name} are in src/app.py")["id"] for name in ("Cats", "Dogs")
    )
    write(project / "src/app.py", "after")
    new = codex.call("note_add", text="Cats are in src/app.py", supersedes=replaced)["id"]
    codex.call("note_mark", id=retracted, as_="retracted")
    assert stale(codex) == {}
    write(project / "src/app.py", "later")
    assert stale(codex) == {new: ["src/app.py"]}


def test_staleness_is_per_worktree(codex, project, tmp_path):
    side = tmp_path / "side"
    git(project, "worktree", "add", side)
    note = codex.call("note_add", text="Routes are in src/app.py")["id"]
    assert stale(codex, repo_path=side) == {}
    write(side / "src/app.py", "after")
    assert (stale(codex), stale(codex, repo_path=side)) == ({}, {note: ["src/app.py"]})
    codex.call("note_mark", id=note, as_="confirmed", repo_path=side)
    assert (stale(codex), stale(codex, repo_path=side)) == ({}, {})


def test_a_name_is_looked_up_from_the_working_folder(codex, project):
    note = codex.call("note_add", text="util.py has the dates", repo_path=project / "web")["id"]
    write(project / "web/util.py", "after")
    assert stale(codex) == {note: ["web/util.py"]}


def test_new_files_count_and_ignored_ones_do_not_make_a_name_ambiguous(codex, project):
    write(project / ".gitignore", "build/\n")
    write(project / "build/new.py", "before")
    write(project / "src/new.py", "before")
    note = codex.call("note_add", text="new.py has the dates")["id"]
    write(project / "src/new.py", "after")
    assert stale(codex) == {note: ["src/new.py"]}


def test_a_project_outside_git(connect, tmp_path):
    write(tmp_path / "deep/plan.txt", "before")
    client = connect(cwd=tmp_path)
    note = client.call("note_add", text="The days are in plan.txt")["id"]
    write(tmp_path / "deep/plan.txt", "after")
    assert stale(client) == {note: ["deep/plan.txt"]}


def test_files_outside_the_project_are_not_watched(codex, project, tmp_path):
    outside = write(tmp_path / "outside.txt", "before")
    (project / "link.txt").symlink_to(outside)
    codex.call("note_add", text=f"See {outside}, ../files/outside.txt and link.txt")
    write(outside, "after")
    assert stale(codex) == {}
