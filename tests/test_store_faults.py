"""The store under kills, locks, a full disk, a read-only folder, damage and a newer acm."""

import os
import resource
import signal
import stat
import time
from pathlib import Path

import pytest

from support import inner
from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.faults import (
    UNPRIVILEGED,
    assert_sound,
    full_disk,
    holding,
    killed_at_byte,
    killed_at_statement,
    query,
    under,
    write_lock,
)
from support.mcp import Client
from support.repos import snapshot
from support.sandbox import until

NOTE = "The ferry leaves from pier nine"


@pytest.fixture
def chat(acm, project):
    """A store with one note and one indexed chat."""
    chat = CodexChat(project, [{"user": "Book the gondola", "assistant": "Booked."}])
    acm("note", NOTE, "--tier", "long")
    acm("index")
    return chat


@pytest.fixture
def memory(state):
    return state / "memory.sqlite3"


@pytest.fixture
def copies(state):
    return state / "chats.sqlite3"


def notes(acm):
    return sorted(note["text"] for note in acm.json("notes").get("notes", ()))


def found(result):
    return [hit["text"] for hit in result.get("hits", ())]


def damage(path, how):
    """In place, as a failing disk would. The log is emptied first, or it would cover the damage."""
    query(path, "PRAGMA wal_checkpoint(TRUNCATE)")
    size = path.stat().st_size
    os.truncate(path, size // 8192 * 4096 + 100 if how == "truncated" else size)
    start = {"header": 0, "pages": 4096, "truncated": size}[how]
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"x" * (size - start))


# Kills


@pytest.mark.parametrize(
    "fault",
    [
        killed_at_statement("journal_mode = WAL"),
        killed_at_statement("CREATE TABLE", 5),
        killed_at_statement("user_version = "),
        killed_at_statement("^COMMIT"),
        killed_at_byte(0),
        killed_at_byte(60_000),
    ],
    ids=[
        "before-wal",
        "among-tables",
        "before-version",
        "before-commit",
        "first-write",
        "mid-write",
    ],
)
def test_a_kill_during_the_migration_leaves_a_store_that_opens(acm, state, fault):
    assert under(acm, fault).run("note", "Never acknowledged", code=None).returncode < 0
    acm("note", NOTE)
    assert notes(acm) == [NOTE]
    assert_sound(state)


def test_a_kill_during_an_upgrade_keeps_the_old_store_whole(acm, chat, memory, state, tmp_path):
    newer = tmp_path / "acm.py"
    step = "ALTER TABLE notes ADD COLUMN extra TEXT;\nCREATE TABLE extras (name TEXT);\n"
    newer.write_text(inner.with_migration(step))
    upgraded, (version,) = acm.using(script=newer), query(memory, "PRAGMA user_version")
    under(upgraded, killed_at_statement("CREATE TABLE extras")).run("notes", code=-signal.SIGKILL)
    assert notes(acm) == [NOTE]
    assert notes(upgraded) == [NOTE]
    assert query(memory, "PRAGMA user_version") == [version + 1]
    assert_sound(state)


def test_a_kill_inside_a_correction_leaves_the_old_note_standing(acm, chat, state):
    (old,) = acm.json("notes")["notes"]
    dying = under(acm, killed_at_statement("INTO notes"))
    dying.run("note", "The ferry is gone", "--supersedes", old["id"], code=-signal.SIGKILL)
    assert notes(acm) == [NOTE]
    assert_sound(state)


@pytest.mark.parametrize(
    "fault",
    [
        killed_at_statement("CREATE TABLE backup_files"),
        killed_at_statement("INSERT INTO events"),
        killed_at_statement("INTO notes"),
        killed_at_statement(r"SELECT count\(\*\) FROM notes"),
        killed_at_byte(40_000),
        killed_at_byte(400_000),
    ],
    ids=["saving", "chats", "replacing", "after", "early-write", "late-write"],
)
def test_a_kill_during_a_restore_leaves_one_state_or_the_other(
    acm, chat, state, copies, tmp_path, fault
):
    for number in range(40):
        query(
            state / "memory.sqlite3",
            "INSERT INTO settings VALUES (?, 'padding', ?)",
            f"{number}",
            "x" * 14_000,
        )
    backup = acm.json("backup", "--to", tmp_path / "backup")["path"]
    query(state / "memory.sqlite3", "DELETE FROM settings WHERE key = 'padding'")
    query(state / "memory.sqlite3", "VACUUM")
    acm("note", "Written after the backup")
    chat.path.unlink()
    copies.unlink()
    assert under(acm, fault).run("restore", backup, code=None).returncode < 0
    assert notes(acm) in ([NOTE], [NOTE, "Written after the backup"])
    assert_sound(state)
    acm("restore", backup)
    assert notes(acm) == [NOTE]
    assert found(acm.json("search", "gondola")) == ["Book the gondola"]
    assert any(holding(state / "backups", "Written after the backup"))


@pytest.mark.parametrize(
    "fault",
    [
        killed_at_statement("CREATE TABLE events"),
        killed_at_statement("INSERT INTO events", 50),
        killed_at_statement("INTO event_words ", 90),
        killed_at_statement("INTO chats", 3),
        killed_at_byte(150_000),
    ],
    ids=["migration", "events", "words", "chat-row", "mid-write"],
)
def test_an_index_run_that_was_killed_is_finished_by_the_next(acm, project, state, copies, fault):
    acm("notes")
    for chat in range(6):
        ClaudeChat(
            project, ({"user": f"stop{chat}x{turn} " + "onward " * 100} for turn in range(20))
        )
    assert under(acm, fault).run("index", code=None).returncode < 0
    assert acm.json("index")["indexed"] > 0
    assert (
        query(copies, "SELECT count(*) FROM events")
        == query(copies, "SELECT count(*) FROM event_words")
        == [240]
    )
    assert len(found(acm.json("search", " ".join(f"stop{chat}x19" for chat in range(6))))) == 6
    assert_sound(state)


# Locks


def test_a_write_outwaits_a_lock_of_ten_seconds_while_reading_goes_on(acm, chat, connect, memory):
    writer, reader = connect("claude"), connect("codex")
    with write_lock(memory):
        release = time.monotonic() + 10
        waiting, command = (
            writer.begin("note_add", text="From the server"),
            acm.start("note", "From the shell"),
        )
        assert [note["text"] for note in reader.call("context")["notes"]] == [NOTE]
        assert found(reader.call("note_search", query="gondola")) == ["Book the gondola"]
        assert writer.request("ping")["result"] == {}
        time.sleep(max(release - time.monotonic(), 0))
        assert command.poll() is None
    writer.finish(waiting)
    assert command.wait(30) == 0
    assert notes(acm) == ["From the server", "From the shell", NOTE]


def test_a_busy_chat_store_blocks_no_note_and_is_not_taken_for_damaged(
    acm, chat, project, state, copies
):
    inode = copies.stat().st_ino
    later = ClaudeChat(project, [{"user": "Cancel the funicular"}])
    with write_lock(copies):
        acm("note", "Written meanwhile")
        result = acm.json("search", "gondola")
        assert found(result) == ["Book the gondola"]
        assert result["indexing"] == {"done": 1, "total": 2}
        assert acm.json("resume", later.id)["messages"][0]["text"] == "Cancel the funicular"
    until(lambda: found(acm.json("search", "funicular")))
    assert copies.stat().st_ino == inode
    assert not list(state.glob("*corrupt*"))


# A full disk


@pytest.mark.parametrize("room", [0, 40_000])
def test_a_full_disk_refuses_a_note_and_loses_none(acm, chat, state, room):
    failure = under(acm, full_disk(room)).json("note", "many words " * 1400, code=1)
    assert failure["error"] == "disk_full"
    assert "space" in failure["message"]
    assert notes(acm) == [NOTE]
    assert_sound(state)


def test_reading_works_on_a_full_disk(acm, chat):
    full = under(acm, full_disk(0))
    assert notes(full) == [NOTE]
    assert found(full.json("search", "gondola")) == ["Book the gondola"]
    assert full.json("resume", chat.id)["messages"][0]["text"] == "Book the gondola"


def test_a_store_that_cannot_be_made_on_a_full_disk_is_not_tried_again_and_again(acm):
    once_at_most = killed_at_statement("PRAGMA journal_mode", count=2)
    failure = under(acm, once_at_most + full_disk(0)).json("note", NOTE, code=1)
    assert failure["error"] == "disk_full"


def test_a_server_carries_on_once_there_is_room_again(acm, chat, connect, state):
    server = connect("claude")
    server.call("context")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    assert server.error("note_add", text="No room for this")["error"] == "disk_full"
    assert found(server.call("note_search", query="ferry")) == [NOTE]
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    server.call("note_add", text="Room again")
    assert notes(acm) == ["Room again", NOTE]
    assert_sound(state)


def test_a_backup_that_does_not_fit_leaves_the_earlier_one(acm, chat, tmp_path):
    acm("backup", "--to", tmp_path / "backup")
    before = snapshot(tmp_path)
    assert (
        under(acm, full_disk(50_000)).json("backup", "--to", tmp_path / "backup", code=1)["error"]
        == "disk_full"
    )
    assert snapshot(tmp_path) == before


def test_an_index_run_that_does_not_fit_says_so_and_keeps_the_copies(acm, chat, project, state):
    chat.path.unlink()
    ClaudeChat(project, ({"user": f"leg{turn} " + "onward " * 200} for turn in range(200)))
    assert under(acm, full_disk(100_000)).json("index", code=1)["error"] == "disk_full"
    assert found(acm.json("search", "gondola")) == ["Book the gondola"]
    assert not list(state.glob("*corrupt*"))


# A read-only state folder


@pytest.fixture
def confined(acm, state):
    """confined() makes the state folder read-only, and gives a command line held to that."""

    def confine():
        for path in [*state.rglob("*"), state]:
            path.chmod(0o500 if path.is_dir() else 0o400)
        return under(acm, UNPRIVILEGED)

    yield confine
    for path in [state, *state.rglob("*")]:
        path.chmod(0o700)


@pytest.mark.parametrize("served", [False, True], ids=["alone", "beside-a-server"])
def test_reading_works_in_a_read_only_state_folder(acm, chat, connect, confined, served):
    expected = [NOTE]
    if served:  # its latest writes are then only in the log
        server = connect("claude")
        server.call("note_add", text="Still in the log")
        server.call("note_search", query="gondola")
        expected = ["Still in the log", NOTE]
    inside = confined()
    assert notes(inside) == expected
    assert sorted(note["text"] for note in inside.json("context")["notes"]) == expected
    (hit,) = inside.json("search", "gondola")["hits"]
    assert inside.json("read", hit["id"])["messages"][0]["text"] == "Book the gondola"
    assert [one["chat"] for one in inside.json("chats")["chats"]] == [chat.id]
    assert inside.json("resume", chat.id)["messages"][0]["text"] == "Book the gondola"
    assert "project" in inside.json("status")


@pytest.mark.parametrize(
    "command",
    [
        ("note", "Refused"),
        ("context", "--hold", "README.md"),
        ("record", "test", "Ran", "Passed"),
        ("index",),
    ],
    ids=lambda command: command[0],
)
def test_writing_in_a_read_only_state_folder_says_what_to_do(
    chat, project, state, confined, command
):
    ClaudeChat(project, [{"user": "Not yet indexed"}])
    inside, before = confined(), snapshot(state)
    failure = inside.json(*command, code=1)
    assert failure["error"] == "read_only"
    assert "MCP" in failure["message"]
    assert snapshot(state) == before


def test_chats_are_read_where_no_store_can_be_made(project, state, confined):
    chat = CodexChat(project, [{"user": "Book the gondola"}])
    state.mkdir()
    inside = confined()
    assert [one["chat"] for one in inside.json("chats")["chats"]] == [chat.id]
    assert inside.json("resume", chat.id)["messages"][0]["text"] == "Book the gondola"
    assert not list(state.iterdir())


def test_a_server_reads_a_read_only_state_folder(chat, confined):
    server = Client(confined(), "claude")
    assert [note["text"] for note in server.call("context")["notes"]] == [NOTE]
    assert server.error("note_add", text="Refused")["error"] == "read_only"
    assert server.close() == 0


# Damage


@pytest.mark.parametrize("how", ["header", "pages", "truncated"])
def test_a_damaged_chat_store_is_set_aside_and_rebuilt(acm, chat, state, copies, how):
    damage(copies, how)
    broken = copies.read_bytes()
    result = acm.json("search", "gondola")
    assert found(result) == ["Book the gondola"]
    assert "chats.sqlite3" in result["problems"][0]
    assert broken in [path.read_bytes() for path in state.glob("chats.sqlite3.corrupt*")]
    assert "problems" not in acm.json("search", "gondola")
    assert notes(acm) == [NOTE]
    assert_sound(state)


@pytest.mark.parametrize("command", ["context", "chats", "resume", "index", "tidy", "backup"])
def test_a_damaged_chat_store_stops_no_command(acm, chat, copies, command):
    damage(copies, "pages")
    assert "error" not in acm.json(command)
    assert found(acm.json("search", "gondola")) == ["Book the gondola"]


@pytest.mark.parametrize("how", ["header", "pages", "deleted"])
def test_running_servers_get_over_the_loss_of_the_chat_store(
    acm, chat, connect, state, copies, how
):
    servers = [connect("claude"), connect("codex")]
    for server in servers:
        server.call("note_search", query="gondola")
    chat.add([{"user": "And the funicular"}])
    acm("index")  # so that the servers cannot answer from the pages that they remember
    copies.unlink() if how == "deleted" else damage(copies, how)
    for server in servers:
        assert found(server.call("note_search", query="funicular")) == ["And the funicular"]
    assert_sound(state)


@pytest.mark.parametrize("how", ["header", "pages", "truncated"])
def test_a_damaged_memory_is_left_alone_until_it_is_restored(
    acm, chat, connect, state, memory, tmp_path, how
):
    backup = acm.json("backup", "--to", tmp_path / "backup")["path"]
    damage(memory, how)
    broken, server = memory.read_bytes(), connect("claude")
    for failure in (
        acm.json("notes", code=1),
        acm.json("note", "New", code=1),
        server.error("context"),
    ):
        assert "acm restore" in failure["message"]
        assert str(memory) in failure["message"]
    assert "restore" in acm("doctor", code=1)
    assert memory.read_bytes() == broken
    previous = acm.json("restore", backup)["previous"]
    assert Path(previous).read_bytes() == broken
    assert [note["text"] for note in server.call("context")["notes"]] == [NOTE]
    assert_sound(state)


@pytest.mark.parametrize("name", ["memory.sqlite3", "chats.sqlite3"])
def test_a_store_from_a_newer_acm_is_refused_untouched(acm, chat, connect, state, name):
    query(state / name, "PRAGMA user_version = 999")
    before = (state / name).read_bytes()
    for failure in (
        acm.json("search", "ferry", code=1),
        connect("claude").error("note_search", query="ferry"),
    ):
        assert "newer acm" in failure["message"]
    assert (state / name).read_bytes() == before
    assert not list(state.glob("*corrupt*"))


def test_a_running_server_notices_an_upgrade_of_its_store(chat, connect, memory):
    server = connect("claude")
    server.call("context")
    query(memory, "PRAGMA user_version = 999")
    assert "newer acm" in server.error("note_add", text="From the past")["message"]
    assert query(memory, "SELECT text FROM notes") == [NOTE]


def test_a_restore_refuses_to_replace_a_newer_store(acm, chat, memory):
    backup = acm.json("backup")["path"]
    query(memory, "PRAGMA user_version = 999")
    before = memory.read_bytes()
    assert "newer acm" in acm.json("restore", backup, code=1)["message"]
    assert memory.read_bytes() == before


@pytest.mark.parametrize("fault", ["damaged", "newer", "a file"])
@pytest.mark.parametrize("event", ["start", "edit"])
def test_a_hook_lets_the_agent_carry_on_whatever_the_store(
    acm, chat, project, memory, fault, event
):
    damage(memory, "header") if fault == "damaged" else query(memory, "PRAGMA user_version = 999")
    flags = ("--home", memory) if fault == "a file" else ()
    payload = (
        f'{{"session_id":"a","cwd":"{project}",'
        f'"tool_name":"Edit","tool_input":{{"file_path":"README.md"}}}}'
    )
    assert acm("hook", event, "--harness", "claude", *flags, stdin=payload) == ""


# Modes


@pytest.mark.parametrize("flags", [(), ("--profile", "work")], ids=["default", "profile"])
def test_all_state_is_private_whatever_the_umask(acm, project, state, connect, standin, flags):
    standin("codex", do.say("Done."))
    ClaudeChat(project, [{"user": "Book the gondola"}])
    before = os.umask(0)
    try:
        server = connect("claude", flags=flags)  # keeps the logs and its lease in being
        server.call("note_search", query="gondola")
        server.call("delegate", summary="Work", tasks=[{"to": "codex", "task": "Work"}])
        acm.using(flags=flags)("backup")
    finally:
        os.umask(before)
    paths = [state, *state.rglob("*")]
    assert {"jobs", "backups", "memory.sqlite3-wal", "chats.sqlite3"} <= {
        path.name for path in paths
    }
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths if path.exists()}
    assert {
        path: oct(mode)
        for path, mode in modes.items()
        if mode != (0o700 if path.is_dir() else 0o600)
    } == {}
