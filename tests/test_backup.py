"""`acm backup` and `acm restore`, also while servers run."""

import itertools
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import standin as do
from support.chats import ClaudeChat
from support.jobs import Boss, Gate, runs_acm
from support.repos import write
from support.sandbox import until
from support.sharing import CONTEXT, append, notes, remember, texts
from support.store import sql


def back_up(acm, *flags):
    return Path(acm.json("backup", *flags)["path"])


def test_backups_are_dated_private_and_all_kept(acm, state):
    remember(acm, "Use tabs")
    made = {back_up(acm) for _ in range(3)}
    assert len(made) == 3
    assert made == set((state / "backups").iterdir())
    assert all(re.search(r"\d{4}-\d\d-\d\dT\d\d-\d\d", path.name) for path in made)
    assert {path.stat().st_mode & 0o777 for path in made} == {0o600}


def test_a_backup_says_how_to_take_in_the_chats_that_it_lacks(acm, project):
    ClaudeChat(project, [{"user": "Mind the zebra crossing"}])
    said = acm("backup")
    assert "1 chat that acm has not copied" in said and "`acm index --all`" in said
    acm("index", "--all")
    assert "not copied" not in acm("backup")


def test_a_backup_goes_where_it_is_told_but_over_no_other_file(acm, state, tmp_path):
    remember(acm, "Use tabs")
    assert back_up(acm, "--to", tmp_path).parent == tmp_path
    assert (
        back_up(acm, "--to", tmp_path / "b")
        == back_up(acm, "--to", tmp_path / "b")
        == tmp_path / "b"
    )
    assert "in place of the earlier backup" in acm("backup", tmp_path / "b")
    assert "in place of" not in acm("backup", tmp_path / "c")
    thesis = write(tmp_path / "thesis.txt", "Years of work")
    for target in (thesis, state / "memory.sqlite3", tmp_path / "no/such/folder"):
        acm.run("backup", "--to", target, code=1)
    assert (thesis.read_text(), texts(acm)) == ("Years of work", ["Use tabs"])


def test_a_restore_goes_back_and_can_be_undone(acm):
    old = remember(acm, "The port is 80")
    backup = back_up(acm)
    before = backup.read_bytes()
    remember(acm, "The port is 8080", "--supersedes", old)
    previous = acm.json("restore", backup)["previous"]
    assert (
        [hit["text"] for hit in acm.json("search", "port")["hits"]]
        == texts(acm)
        == ["The port is 80"]
    )
    assert backup.read_bytes() == before
    acm("restore", previous)
    assert texts(acm) == ["The port is 8080"]


def test_one_file_brings_back_a_lost_state_folder(acm, project, state, tmp_path):
    chat = ClaudeChat(project, [{"user": "Mind the zebra crossing"}])
    found = {
        remember(acm, "A zebra note"),
        acm.json("record", "test", "Zebra", "It passed")["id"],
        f"{chat.id}#1",
    }
    acm("config", "max_jobs", "9")
    acm("index")
    backup = back_up(acm, "--to", tmp_path)
    shutil.rmtree(state)
    chat.path.unlink()
    acm("restore", backup)
    assert {hit["id"] for hit in acm.json("search", "zebra")["hits"]} == found
    assert acm.json("config", "max_jobs")["settings"][0]["value"] == "9"
    assert sql(state, "PRAGMA journal_mode") == [("wal",)]
    assert (state / "memory.sqlite3").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("lost", ["file", "folder", "file and state"])
def test_a_lost_context_file_comes_back(acm, project, state, tmp_path, lost):
    acm("share")
    remember(acm, "Use tabs")
    append(project / CONTEXT, "\n## Typed\nOnly in the file\n")
    content, backup = (project / CONTEXT).read_bytes(), back_up(acm, "--to", tmp_path)
    (project / CONTEXT).unlink()
    if lost != "file":
        shutil.rmtree(project / ".context" if lost == "folder" else state)
    assert "CONTEXT.md was missing, and is back" in acm("restore", backup)
    assert (project / CONTEXT).read_bytes() == content
    assert (project / ".context/.gitattributes").read_text() == "CONTEXT.md merge=union\n"
    assert texts(acm) == ["Only in the file", "Use tabs"]


@pytest.mark.parametrize("flags", [(), ("--global",)])
def test_a_restore_says_that_sharing_is_on_again_and_how_to_stop_it(acm, flags):
    remember(acm, "Use tabs")
    acm("note", "Be brief", "--tier", "long", "--scope", "global")
    acm("share", *flags)
    backup = back_up(acm)
    assert "Sharing" not in acm("restore", backup)
    acm("share", "--off", *flags)
    advice = re.search(r"Sharing is on again.*`acm (share .*)`", acm("restore", backup))
    assert advice[1].split() == ["share", "--off", *flags]


def test_a_context_file_that_is_there_is_not_rewritten(acm, project):
    acm("share")
    remember(acm, "Use tabs")
    backup = back_up(acm)
    remember(acm, "Amounts are integer cents")
    content = (project / CONTEXT).read_bytes()
    told = acm("restore", backup)
    assert "and 1 note" in told and "listed as from the repository" in told
    assert (project / CONTEXT).read_bytes() == content
    assert texts(acm) == ["Amounts are integer cents", "Use tabs"]


def test_a_restore_does_not_bring_back_what_was_forgotten(acm, state):
    note = remember(acm, "The zebra is secret")
    backup = back_up(acm)
    acm("forget", note, "--yes")
    assert "stays erased" in acm("restore", backup)
    assert notes(acm, "--history") == {}
    assert [path.name for path in state.glob("memory.*") if b"zebra" in path.read_bytes()] == []


DAMAGE = {
    "empty": lambda data: b"",
    "text": lambda data: b"# Context Memory\n",
    "cut short": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: data[:8192] + b"\xff" * 16384 + data[8192 + 16384 :],
    "newer": lambda data: data[:60] + (999).to_bytes(4, "big") + data[64:],  # user_version
}


@pytest.mark.parametrize("damage", [*DAMAGE, "missing"])
def test_a_bad_file_is_refused_and_nothing_changes(acm, state, tmp_path, damage):
    data = back_up(acm).read_bytes()
    remember(acm, "Use tabs")
    if damage in DAMAGE:
        write(tmp_path / "bad", DAMAGE[damage](data))
    assert str(tmp_path / "bad") in acm.run("restore", tmp_path / "bad", code=1).stderr
    assert (texts(acm), len(list((state / "backups").iterdir()))) == (["Use tabs"], 1)


@pytest.mark.parametrize("damage", ["text", "cut short", "overwritten"])
def test_a_damaged_store_is_restored_and_kept(acm, state, damage):
    remember(acm, "Use tabs")
    backup, store = back_up(acm), state / "memory.sqlite3"
    sql(state, "PRAGMA wal_checkpoint(TRUNCATE)")
    damaged = write(store, DAMAGE[damage](store.read_bytes())).read_bytes()
    previous = Path(acm.json("restore", backup)["previous"])
    assert (texts(acm), previous.read_bytes() == damaged) == (["Use tabs"], True)


# While servers run


def test_a_running_server_carries_on_with_the_restored_store(acm, connect):
    codex = connect("codex")
    codex.call("note_add", text="Before the backup")
    backup = back_up(acm)
    for number in range(3):
        codex.call("note_add", text=f"After the backup {number}")
    codex.call("context")
    acm("restore", backup)
    assert [hit["text"] for hit in codex.call("note_search", query="backup")["hits"]] == [
        "Before the backup"
    ]
    added = remember(acm, "After the restore")
    assert added in [note["id"] for note in codex.call("context")["notes"]]
    codex.call("note_add", text="From the server")
    assert texts(acm) == ["After the restore", "Before the backup", "From the server"]


def test_a_restore_leaves_the_holds_of_running_chats_as_they_are(acm, connect):
    codex = connect("codex")
    codex.call("context", hold=["released.py"])
    backup = back_up(acm)
    codex.call("context", hold=[])
    codex.call("context", hold=["held.py"])
    acm("restore", backup)
    assert [hold["path"] for hold in acm.json("status").get("held", [])] == ["held.py"]


@pytest.mark.parametrize("known", [True, False], ids=["project-in-backup", "project-is-newer"])
def test_a_running_job_outlives_a_restore(acm, standin, known):
    if known:
        remember(acm, "Use tabs")
    backup, gate, boss = back_up(acm), Gate(), Boss(acm)
    codex = standin("codex", gate.step, runs_acm(acm, "note", "From the worker"), do.say("Done."))
    job = boss.start("codex")
    codex.started()
    acm("restore", backup)
    gate.open()
    assert [one["id"] for one in acm.json("status").get("jobs", [])] == [job["id"]]
    assert boss.ended(job)["state"] == "done"
    assert "From the worker" in texts(acm)


def test_what_is_written_during_a_restore_is_in_the_store_or_in_the_saved_state(
    acm, connect, state, tmp_path
):
    remember(acm, "Use tabs")
    backup, acknowledged, stop = back_up(acm), [], threading.Event()

    def keep_writing(client):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            acknowledged.append(client.call("note_add", text=f"{client.chat} wrote {number}")["id"])

    with ThreadPoolExecutor() as pool:
        try:
            writers = [pool.submit(keep_writing, connect("codex")) for _ in range(2)]
            until(lambda: len(acknowledged) > 10)
            previous = acm.json("restore", backup)["previous"]
            reached = len(acknowledged)
            until(lambda: len(acknowledged) > reached + 10)
        finally:
            stop.set()
    assert [writer.result() for writer in writers] == [None, None]
    assert sql(state, "PRAGMA integrity_check") == [("ok",)]
    saved = acm.using(env={"ACM_HOME": tmp_path})
    saved("restore", previous)
    assert set(acknowledged) - notes(acm).keys() - notes(saved).keys() == set()


@pytest.mark.parametrize("was_shared", [True, False])
def test_a_restore_says_that_a_context_file_stays_as_it_is(acm, was_shared):
    remember(acm, "Use tabs")
    if was_shared:
        acm("share")
    backup = back_up(acm)
    assert "CONTEXT.md" not in acm("restore", backup)
    acm("share")
    remember(acm, "Pack light")
    assert "CONTEXT.md is left as it is now" in acm("restore", backup)
    assert texts(acm) == ["Pack light", "Use tabs"]


@pytest.mark.parametrize(
    ("key", "former", "present"),
    [("keep_days", "90", "30"), ("agents", "codex", "claude"), ("exclude", "/usr", "/etc")],
)
def test_a_restore_names_the_setting_that_it_leaves_as_it_is(acm, key, former, present):
    acm("config", key, former)
    backup = back_up(acm)
    assert "did not change" not in acm("restore", backup)
    acm("config", key, present)
    acm("config", "max_jobs", "2")
    assert f"It did not change {key}:" in acm("restore", backup)
    assert acm("config", "--export").split()[:4] == ["acm", "config", key, present]
