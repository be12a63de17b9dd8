"""`acm import`: agent-cowork-memory's database, a CONTEXT.md, and another machine's backup."""

import hashlib
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from support import standin as do
from support.chats import ClaudeChat
from support.jobs import Boss
from support.repos import git, snapshot, write
from support.sharing import CONTEXT, entry, hook, notes, other_project, remember, texts

OLD_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;
CREATE TABLE projects (id PRIMARY KEY, root);
CREATE TABLE threads (id PRIMARY KEY, project_id, name, status, created_at, updated_at);
CREATE TABLE events (thread_id, at, kind, text);
CREATE TABLE notes (
    id PRIMARY KEY, project_id, thread_id, harness, tier, body, created_at, expires_at, replaced_by
);
CREATE TABLE note_files (note_id, path, hash);
CREATE TABLE jobs (
    id PRIMARY KEY, project_id, thread_id, kind, task, state, result, started_at, finished_at
);
"""
MAY, JUNE = "2026-05-01T10:00:00.000Z", "2026-06-01T10:00:00.000Z"
OLD_NOTES = ["Deploy with [redacted]", "README.md has the title", "The port is 8080"]


def insert(db, **tables):
    for table, rows in tables.items():
        db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


@pytest.fixture
def old_path(state):
    state.mkdir()
    return state / "acm.sqlite3"


@pytest.fixture
def old(project, old_path):
    """An open connection to agent-cowork-memory's database, so its rows are still in the log."""
    with closing(sqlite3.connect(old_path, isolation_level=None)) as db:
        db.executescript(OLD_SCHEMA)
        insert(
            db,
            projects=[(1, str(project)), (2, str(project.parent / "gone"))],
            threads=[
                (1, 1, "Plan the fares", "open", MAY, JUNE),
                (2, 1, "Set up", "done", MAY, MAY),
            ],
            events=[(1, MAY, "handoff", "Codex took over")],
            notes=[
                (1, 1, 1, "codex", "long", "The port is 80", MAY, None, 2),
                (2, 1, 1, "claude", "long", "The port is 8080", JUNE, None, None),
                (3, 1, None, "codex", "long", "README.md has the title", MAY, None, None),
                (4, 1, 1, "codex", "short", "The build is red", MAY, JUNE, None),
                (5, 1, 1, None, "long", "Deploy with ghp_" + "a1B2" * 9, MAY, None, None),
                (6, 2, None, "codex", "long", "Of a folder that is gone", MAY, None, None),
            ],
            note_files=[
                (3, "README.md", hashlib.sha256((project / "README.md").read_bytes()).hexdigest())
            ],
            jobs=[
                (
                    "j_0a1b2c3d",
                    1,
                    1,
                    "opencode",
                    "Write the tests",
                    "done",
                    "Twelve zebra tests pass",
                    MAY,
                    JUNE,
                ),
                ("j_1a1b2c3d", 1, 1, "codex", "Vanish", "gone", None, MAY, None),
                ("j_2a1b2c3d", 1, 1, "codex", "Still at it", "running", None, MAY, None),
            ],
        )
        yield db


def added(result):
    return {name: count for name, count in result.items() if count}


# agent-cowork-memory


def test_old_notes_come_with_their_history_and_staleness(acm, project, old):
    assert added(acm.json("import")) == {"notes": 6, "threads": 2, "jobs": 2}
    assert texts(acm) == OLD_NOTES
    (hit,) = acm.json("search", "port")["hits"]
    history = [
        (one["text"], one["by"], one["at"][:10]) for one in acm.json("read", hit["id"])["history"]
    ]
    assert history == [
        ("The port is 80", "codex", "2026-05-01"),
        ("The port is 8080", "claude", "2026-06-01"),
    ]
    assert notes(acm, "--stale") == {}
    write(project / "README.md", "# Tour\n")
    assert [note["stale"] for note in notes(acm, "--stale").values()] == [["README.md"]]
    assert texts(other_project(acm, "gone")) == ["Of a folder that is gone"]


def test_old_threads_and_finished_jobs_come_too(acm, old):
    acm("import")
    (thread,) = acm.json("context")["open_threads"]
    assert thread["name"] == "Plan the fares"
    assert "Codex took over" in acm.json("read", thread["id"])["text"]
    jobs = {job["id"]: job["state"] for job in acm.json("status")["jobs"]}
    assert jobs == {"j_0a1b2c3d": "done", "j_1a1b2c3d": "failed"}
    assert [hit["id"] for hit in acm.json("search", "zebra")["hits"]] == ["j_0a1b2c3d"]
    assert acm.json("read", "j_0a1b2c3d")["text"] == "Twelve zebra tests pass"
    assert [one["by"] for one in acm.json("log")["entries"]] == ["codex", "opencode"]


@pytest.mark.parametrize("running", [True, False])
def test_a_second_import_adds_nothing_and_the_source_is_untouched(acm, state, old, running):
    def source():
        return {
            path.name: path.read_bytes()
            for path in state.glob("acm.sqlite3*")
            if "-shm" not in path.name
        }

    if not running:
        old.close()
    before = source()
    acm("import")
    first = acm.json()
    assert added(acm.json("import")) == {}
    assert (acm.json(), texts(acm), source()) == (first, OLD_NOTES, before)


def test_a_later_import_brings_only_what_is_new(acm, project, old):
    acm("import")
    acm("mark", acm.json("search", "deploy")["hits"][0]["id"], "retracted")
    insert(old, projects=[(n, str(project.parent / f"new-{n}")) for n in range(3, 60)])
    insert(old, notes=[(7, 1, 1, "codex", "long", "The port is 9000", JUNE, None, None)])
    old.execute("UPDATE notes SET replaced_by = 7 WHERE id = 2")
    assert added(acm.json("import")) == {"notes": 1}
    assert texts(acm) == ["README.md has the title", "The port is 9000"]


def test_a_forgotten_note_is_not_imported_again(acm, old):
    acm("import")
    acm("forget", acm.json("search", "port")["hits"][0]["id"], "--yes")
    acm("import")
    assert texts(acm) == OLD_NOTES[:2]


@pytest.mark.parametrize(
    "damage", ["ALTER TABLE jobs RENAME kind TO sort", "ALTER TABLE notes RENAME body TO words"]
)
def test_an_old_database_of_another_shape_is_refused_whole(acm, old, damage):
    old.execute(damage)
    assert "acm.sqlite3" in acm.run("import", code=1).stderr
    assert (texts(acm), acm.json("context").get("open_threads")) == ([], None)


@pytest.mark.parametrize("command", [("setup",), ("doctor",)])
def test_setup_and_doctor_mention_an_old_database(acm, standin, old_path, command):
    standin("codex")
    assert "acm import" not in acm(*command, code=None)
    old_path.touch()
    assert f"{old_path}. `acm import` brings" in acm(*command, code=None)


# CONTEXT.md

MARKDOWN = (
    "## Style\n- Use tabs\n"
    + entry("The port is 80", id="n_0123456789ab", agent="codex")
    + entry("The port is 8080", supersedes="n_0123456789ab", section="Facts")
)


def test_any_context_file_becomes_this_projects_notes_once(acm, project, tmp_path):
    source = write(tmp_path / "notes.md", MARKDOWN)
    assert added(acm.json("import", source)) == {"notes": 3}
    assert added(acm.json("import", source)) == {}
    assert snapshot(tmp_path) == {"notes.md": MARKDOWN.encode()}
    source.unlink()
    assert texts(acm) == ["- Use tabs", "The port is 8080"]
    assert acm.json("read", "n_0123456789ab")["state"] == "replaced"
    assert texts(other_project(acm)) == []
    assert not (project / ".context").exists()


def test_importing_the_projects_own_file_keeps_its_notes_when_it_goes(acm, project):
    file = write(project / CONTEXT, MARKDOWN)
    before = list(notes(acm))
    acm("import", CONTEXT)
    assert list(notes(acm)) == before
    file.unlink()
    assert list(notes(acm)) == before
    assert "Use tabs" in hook(acm, "start")


def test_another_projects_file_can_be_imported(acm):
    other = other_project(acm)
    other("share")
    remember(other, "Use tabs")
    acm("import", other.cwd / CONTEXT)
    assert texts(acm) == texts(other) == ["Use tabs"]


def test_imported_notes_reach_the_shared_file(acm, project, tmp_path):
    acm("share")
    acm("import", write(tmp_path / "notes.md", MARKDOWN))
    assert texts(acm.using(env={"ACM_HOME": tmp_path / "fresh"})) == [
        "- Use tabs",
        "The port is 8080",
    ]


@pytest.mark.parametrize(
    "content",
    [
        random.Random(0).randbytes(5000),
        "Tabs".encode("utf-16"),
        b"Caf\xe9",
        b"SQLite format 3\0" + b"x" * 5000,
        None,
    ],
    ids=["binary", "utf-16", "latin-1", "damaged-database", "missing"],
)
def test_a_file_that_cannot_be_imported_is_named(acm, tmp_path, content):
    if content:
        write(tmp_path / "source", content)
    assert str(tmp_path / "source") in acm.run("import", tmp_path / "source", code=1).stderr
    assert texts(acm) == []


def test_another_programs_database_is_refused(acm, tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE notes (title)")
    before = snapshot(tmp_path)
    assert "other.db" in acm.run("import", tmp_path / "other.db", code=1).stderr
    assert snapshot(tmp_path) == before


# Another machine's backup


@pytest.fixture
def laptop(acm, project, tmp_path):
    """The same repository at another path, with another home and another spelling of its remote."""
    laptop = other_project(acm, "trip-on-the-laptop").using(env={"HOME": tmp_path})
    git(project, "remote", "add", "origin", "git@example.invalid:team/trip.git")
    git(laptop.cwd, "remote", "add", "origin", "https://example.invalid/team/trip")
    return laptop


@pytest.mark.parametrize("known", [True, False], ids=["project-in-use", "new-machine"])
def test_a_backup_is_mapped_by_git_remote_and_imported_once(acm, laptop, standin, tmp_path, known):
    standin("codex", do.say("Counted the zebras."))
    chat = ClaudeChat(laptop.cwd, [{"user": "Mind the zebra crossing"}], home=tmp_path)
    old = remember(laptop, "The port is 80")
    new = remember(
        laptop, "The zebra port is 8080", "--supersedes", old, "--sources", f"{chat.id}#1"
    )
    record = laptop.json("record", "test", "Tested the zebra", "It passed")["id"]
    job = Boss(laptop).run("codex")["id"]
    remember(other_project(laptop), "A zebra of another project")
    laptop("index")
    source = laptop.json("backup", "--to", tmp_path / "laptop.sqlite3")["path"]
    before, ours = (
        (tmp_path / "laptop.sqlite3").read_bytes(),
        [remember(acm, "Written here")] if known else [],
    )

    acm("import", source)
    assert added(acm.json("import", source)) == {}
    assert set(notes(acm)) == {new, *ours}
    assert {hit["id"] for hit in acm.json("search", "zebra")["hits"]} == {
        new,
        record,
        job,
        f"{chat.id}#1",
    }
    note = acm.json("read", new)
    assert [one["id"] for one in note["history"]] == [old, new]
    assert note["sources"][0]["text"] == "Mind the zebra crossing"
    assert acm.json("resume", chat.id)["messages"][0]["text"] == "Mind the zebra crossing"
    assert [path.read_bytes() == before for path in tmp_path.glob("laptop.sqlite3*")] == [True]


@pytest.mark.parametrize("is_at_same_path", [True, False])
def test_a_job_whose_work_stayed_on_the_other_machine_is_not_merged_or_continued(
    acm, laptop, standin, project, tmp_path, is_at_same_path
):
    standin("codex", do.edit("plan.md"), do.say("Planned."))
    job = Boss(laptop).run("codex", worktree=True)["id"]
    assert f"lacks the worktree of {job}" in laptop("backup", tmp_path / "laptop.sqlite3")
    moved = laptop.cwd.rename(tmp_path / "out-of-reach")
    if is_at_same_path:
        git(tmp_path, "clone", moved, laptop.cwd)
        git(laptop.cwd, "remote", "set-url", "origin", "https://example.invalid/team/trip")
    here = acm.using(cwd=laptop.cwd if is_at_same_path else project)
    here("import", tmp_path / "laptop.sqlite3")
    report = here("job", job)
    assert "is still there" in report
    assert "merge" not in report.replace(str(tmp_path), "")
    assert "Nothing was merged" in here.run("job", job, "merge", code=1).stderr
    assert "Delegate anew" in here.run("job", job, "reply", "Go on", code=1).stderr
    (listed,) = here.json("jobs")["jobs"]
    assert (listed["state"], listed.get("merged")) == ("done", None)


@pytest.mark.parametrize("at_once", [True, False], ids=["with-the-file", "afterwards"])
def test_a_project_without_an_origin_is_found_by_its_former_folder(acm, laptop, tmp_path, at_once):
    there = other_project(laptop)
    remember(laptop, "A project with an origin")
    note = remember(there, "A project without one")
    chat = ClaudeChat(there.cwd, [{"user": "Mind the zebra crossing"}], home=tmp_path)
    there("index")
    source = laptop.json("backup")["path"]
    shutil.rmtree(laptop.cwd)
    here = acm.using(cwd=there.cwd.rename(tmp_path / "moved"))
    own = remember(here, "Written here before")

    for _ in range(0 if at_once else 2):
        listed = [line for line in here("import", source).splitlines() if line.startswith("•")]
        assert listed == [f"• {there.cwd}"]
        assert str(there.cwd) in here.run("import", "--was", laptop.cwd, code=1).stderr
    assert "is on this machine" in here.run("import", "--was", acm.cwd, code=1).stderr
    assert "waiting" not in here("import", *([source] if at_once else []), "--was", there.cwd)
    assert here("import", source) == "Nothing was new.\n"
    assert set(notes(here)) == {note, own}
    assert [hit["id"] for hit in here.json("search", "zebra")["hits"]] == [f"{chat.id}#1"]
    assert [one["chat"] for one in here.json("chats")["chats"]] == [chat.id]


@pytest.mark.parametrize("commands", ["import", "restore", "restore import"])
def test_a_copy_at_another_path_is_told_how_to_get_its_notes(acm, tmp_path, commands):
    there = other_project(acm, "old/blog").using(env={"ACM_HOME": tmp_path / "old-state"})
    note = remember(there, "Posts are built with Hugo")
    source = there.json("backup")["path"]
    here = acm.using(cwd=shutil.copytree(there.cwd, tmp_path / "new/blog"))
    shutil.rmtree(there.cwd)
    for command in commands.split():
        assert f"• {there.cwd}" in here(command, source)

    remember(here, "Answer in British English", "--scope", "global")
    advice = f"`acm import --was {there.cwd}`"
    for line in ("", "notes", "chats", "resume", "search hugo", "log"):
        done = here.run(*line.split(), code=None)
        assert advice in done.stdout + done.stderr
    assert "--was" not in acm("notes")
    assert f"waiting: {there.cwd}" in here.run("import", "--was", here.cwd, code=1).stderr
    here("import", "--was", there.cwd)
    assert note in notes(here)


def test_a_moved_projects_chats_are_shown_at_its_new_folder(acm, tmp_path):
    there = other_project(acm, "old/blog").using(env={"ACM_HOME": tmp_path / "old-state"})
    ClaudeChat(there.cwd, [{"user": "Mind the zebra crossing"}])
    there("index")
    source = there.json("backup")["path"]
    here = acm.using(cwd=shutil.copytree(there.cwd, tmp_path / "new/blog"))
    shutil.rmtree(there.cwd)

    mistyped = here.run("import", source, "--was", f"{there.cwd}g", code=1).stderr
    assert "was imported, but --was did nothing" in mistyped
    for _ in range(2):
        assert "now has the notes and chats" in here("import", source, "--was", there.cwd)
    assert str(there.cwd) not in here("chats")
    for line in ("chats --all", "search zebra --all"):
        assert str(here.cwd) in here(*line.split())


def test_backups_can_go_back_and_forth(acm, laptop):
    def swap():
        acm("import", laptop.json("backup")["path"])
        laptop("import", acm.json("backup")["path"])

    port, friday = remember(laptop, "The port is 80"), remember(acm, "Deploy on Fridays")
    remember(laptop, "I prefer tabs", "--scope", "global")
    swap()
    remember(acm, "The port is 8080", "--supersedes", port)
    laptop("mark", friday, "retracted")
    swap()
    assert texts(acm) == texts(laptop) == ["I prefer tabs", "The port is 8080"]


def test_a_note_that_came_by_git_and_by_backup_is_one_note_of_ours(acm, project, laptop):
    laptop("share")
    note = remember(laptop, "Use tabs")
    file = write(project / CONTEXT, (laptop.cwd / CONTEXT).read_bytes())
    assert list(notes(acm)) == [note]
    acm("import", laptop.json("backup")["path"])
    assert list(notes(acm)) == [note]
    file.unlink()
    assert list(notes(acm)) == [note]


def test_a_backup_brings_none_of_its_machines_choices(acm, project, laptop):
    laptop("share")
    laptop("config", "distil", "codex")
    acm("import", laptop.json("backup")["path"])
    remember(acm, "Use tabs")
    assert not (project / ".context").exists()
    assert not acm.json("config", "distil")["settings"][0].get("value")


def test_a_backup_brings_what_was_forgotten_but_erases_no_note_written_here(acm, project, laptop):
    ours = remember(acm, "Deploy on Fridays")
    laptop("import", acm.json("backup")["path"])
    laptop("share")
    theirs = remember(laptop, "The port is 80")
    write(project / CONTEXT, (laptop.cwd / CONTEXT).read_bytes())
    assert set(notes(acm)) == {ours, theirs}
    for note in (ours, theirs):
        laptop("forget", note, "--yes")
    acm("import", laptop.json("backup")["path"])
    file = project / CONTEXT
    write(file, file.read_text() + entry("Use tabs"))
    assert texts(acm) == ["Deploy on Fridays", "Use tabs"]


def test_a_backup_does_not_join_projects_at_one_path_whose_remotes_differ(acm, project, tmp_path):
    elsewhere = acm.using(env={"HOME": tmp_path})
    git(project, "remote", "add", "origin", "https://example.invalid/team/payroll")
    remember(elsewhere, "Wages go out on Mondays")
    backup = elsewhere.json("backup")["path"]
    git(project, "remote", "set-url", "origin", "https://example.invalid/team/trip")
    remember(acm, "Deploy on Fridays")
    acm("import", backup)
    payroll = other_project(acm)
    git(payroll.cwd, "remote", "add", "origin", "https://example.invalid/team/payroll")
    assert (texts(acm), texts(payroll)) == (["Deploy on Fridays"], ["Wages go out on Mondays"])


def test_a_backup_has_an_origin_that_was_added_since_acm_last_ran_there(acm, project, tmp_path):
    there = other_project(acm, "late").using(env={"ACM_HOME": tmp_path / "old-state"})
    note = remember(there, "Amounts are integer cents")
    for clone in (there.cwd, project):
        git(clone, "remote", "add", "origin", "https://example.invalid/team/late")
    source = there.using(cwd=tmp_path).json("backup")["path"]
    shutil.rmtree(there.cwd)
    acm("import", source)
    assert list(notes(acm)) == [note]
