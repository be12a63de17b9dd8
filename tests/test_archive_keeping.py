"""The archive may be the only copy: it keeps what a transcript loses, and survives a bad page."""

import random
import sqlite3
import time
from contextlib import closing

import pytest

from support import standin as do
from support.chats import FORMS, ClaudeChat
from support.faults import assert_sound, query
from support.reading import listing, move
from support.repos import make_repo
from support.samples import claude_slug
from support.screen import on_terminal

PAGE = 4096


def marks(acm, words):
    return [
        (hit["text"], hit.get("abandoned")) for hit in acm.json("search", words).get("hits", ())
    ]


@pytest.fixture(params=FORMS)
def cut(acm, project, request):
    """A chat whose second turn was archived, and then lost from its transcript.

    `whole` is how the transcript was before.
    """
    chat = FORMS[request.param](project, [{"user": "The ferry is slow"}])
    start = chat.path.read_bytes()
    chat.add([{"user": "The dingo ferry is the ferry to take"}])
    chat.whole = chat.path.read_bytes()
    acm("index")
    chat.path.write_bytes(start)
    acm("index")
    return chat


def test_lost_text_is_found_after_the_rest_and_opens_but_is_not_handed_on(acm, cut):
    assert marks(acm, "ferry") == [
        ("The ferry is slow", None),
        ("The dingo ferry is the ferry to take", True),
    ]
    (hit,) = acm.json("search", "dingo")["hits"]
    assert acm.json("read", hit["id"])["messages"][0]["text"] == hit["text"]
    assert "dingo" not in acm("resume", cut.id)
    cut.path.unlink()
    assert "dingo" not in acm("resume", cut.id)


def test_text_that_comes_back_is_there_once(acm, cut, state):
    cut.path.write_bytes(cut.whole)
    assert marks(acm, "dingo") == [("The dingo ferry is the ferry to take", None)]
    assert_sound(state)


def test_lost_text_outlasts_further_turns_and_a_backup(acm, cut, state):
    cut.add([{"user": "Something else"}])
    acm("index")
    backup = acm.json("backup")["path"]
    for path in state.glob("chats.sqlite3*"):
        path.unlink()
    acm("index")
    acm("restore", backup)
    assert marks(acm, "dingo") == [("The dingo ferry is the ferry to take", True)]


def test_lost_text_moves_with_its_chat(acm, project, home, tmp_path):
    chat = ClaudeChat(project, [{"user": "Start"}])
    start = chat.path.read_bytes()
    chat.add([{"user": "The dingo decision"}])
    acm("index")
    shed = make_repo(tmp_path / "shed")
    chat.path.write_bytes(start.replace(bytes(project), bytes(shed)))
    move(chat.path, home / ".claude/projects" / claude_slug(shed) / chat.path.name)
    assert marks(acm.using(cwd=shed), "dingo") == [("The dingo decision", True)]


def test_a_message_that_has_grown_is_not_kept_twice(acm, project):
    chat = ClaudeChat(project, [{"user": "Start", "assistant": "The dingo"}])
    acm("index")
    chat.path.write_bytes(chat.path.read_bytes().replace(b"The dingo", b"The dingo decision"))
    assert marks(acm, "dingo") == [("The dingo decision", None)]


@pytest.fixture
def only_copies(acm, project):
    """Sixty chats of ten long messages, whose transcripts are gone."""
    turns = (
        [{"user": f"quokka{number} " + "words here " * 100, "assistant": "ok"}] * 5
        for number in range(60)
    )
    chats = [ClaudeChat(project, one) for one in turns]
    acm("index")
    for chat in chats:
        chat.path.unlink()
    return chats


def zero_a_leaf(state, table):
    path = state / "chats.sqlite3"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (page,) = db.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = ?", [table]
        ).fetchone()
    data = bytearray(path.read_bytes())
    while data[(page - 1) * PAGE] in (2, 5):  # an interior page: follow one of its cells
        start = (page - 1) * PAGE
        cell = random.Random(page).randrange(int.from_bytes(data[start + 3 : start + 5], "big"))
        offset = int.from_bytes(data[start + 12 + 2 * cell : start + 14 + 2 * cell], "big")
        page = int.from_bytes(data[start + offset : start + offset + 4], "big")
    data[(page - 1) * PAGE : page * PAGE] = bytes(PAGE)
    path.write_bytes(data)


@pytest.mark.parametrize(
    "table", ["events", "chats", "sqlite_autoindex_chats_1", "roots", "event_words_data"]
)
def test_one_bad_page_costs_at_most_its_own_rows_and_the_backup_has_the_rest(
    acm, state, only_copies, table
):
    zero_a_leaf(state, table)
    result = acm.json("backup")
    damaged = min(state.glob("chats.sqlite3.corrupt-*"))
    with closing(sqlite3.connect(result["path"])) as backup:
        (saved,) = backup.execute("SELECT count(*) FROM backup_events").fetchone()
    assert 600 - saved in (range(1, 9) if table == "events" else [0])
    for said in (result["problems"][0], acm.run("doctor", code=None).stdout):
        assert (
            f"{saved} messages of 60 chats were saved, and {600 - saved} could not be read" in said
        )
        assert str(damaged) in said
    assert len(listing(acm, "--limit", "99")) == 60
    assert acm.json("search", "quokka59")["hits"]
    assert_sound(state)


def overwrite(state, page, content):
    with (state / "chats.sqlite3").open("r+b") as file:
        file.seek((page - 1) * PAGE)
        file.write(content)


def salvaged(acm, state):
    """The texts in a backup that is made of a damaged archive."""
    path = acm.json("backup")["path"]
    assert list(state.glob("chats.sqlite3.corrupt-*"))
    with closing(sqlite3.connect(path)) as backup:
        return [text for (text,) in backup.execute("SELECT text FROM backup_events")]


def root_page(state, table):
    with closing(sqlite3.connect(state / "chats.sqlite3")) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return dict(
            db.execute("SELECT name, rootpage FROM sqlite_master UNION SELECT 'schema', 1")
        )[table]


@pytest.mark.parametrize(
    "content", [bytes(PAGE), random.Random(1).randbytes(PAGE)], ids=["zeroes", "noise"]
)
@pytest.mark.parametrize("table", ["schema", "events", "chats"])
def test_a_bad_page_that_leads_to_others_hides_none_of_them(
    acm, state, only_copies, table, content
):
    overwrite(state, root_page(state, table), content)
    assert len(salvaged(acm, state)) == 600
    assert len(listing(acm, "--limit", "99")) == 60
    assert_sound(state)


def test_a_message_of_many_pages_is_salvaged_whole(acm, state, project):
    long = " ".join(f"word{number}" for number in range(9000))
    chat = ClaudeChat(project, [{"user": long}])
    acm("index")
    chat.path.unlink()
    overwrite(state, root_page(state, "schema"), bytes(PAGE))
    assert salvaged(acm, state) == [long, "Done."]


def test_what_is_only_in_the_log_is_salvaged_and_what_was_deleted_is_not(acm, state, only_copies):
    page = root_page(state, "sqlite_autoindex_roots_1")
    with closing(sqlite3.connect(state / "chats.sqlite3", isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = OFF")  # SQLite's default, though not Debian's
        db.execute("DELETE FROM events WHERE text NOT LIKE 'quokka7 %'")
        db.execute("UPDATE events SET text = 'changed'")
        kept = {suffix: (state / f"chats.sqlite3{suffix}").read_bytes() for suffix in ("", "-wal")}
    for suffix, content in kept.items():
        (state / f"chats.sqlite3{suffix}").write_bytes(content)
    overwrite(state, page, bytes(PAGE))
    assert salvaged(acm, state) == ["changed"] * 5


def test_a_file_that_was_cut_short_loses_only_its_end(acm, state, only_copies):
    path = state / "chats.sqlite3"
    path.write_bytes(path.read_bytes()[:-PAGE])
    acm("backup")
    assert len(listing(acm, "--limit", "99")) >= 59


def test_a_job_is_found_by_the_same_words_after_a_restore(acm, standin):
    standin("codex", do.edit("quokka.md"))
    (job,) = acm.json("delegate", "codex", "Write the page")["jobs"]
    acm("restore", acm.json("backup")["path"])
    assert [hit["id"] for hit in acm.json("search", "quokka", "--in", "jobs")["hits"]] == [
        job["id"]
    ]


@pytest.mark.parametrize("way", ["import", "restore"])
def test_an_excluded_folder_in_the_home_folder_is_excluded_in_the_next(acm, home, tmp_path, way):
    acm("config", "exclude", home / "secret", "/srv/clients")
    there = acm.using(env={"HOME": tmp_path})
    said = there(way, acm.json("backup")["path"])
    assert there.json("config", "exclude")["settings"][0]["value"] == (
        f"{tmp_path / 'secret'}, /srv/clients"
    )
    assert "/srv/clients is excluded, but there is no folder" in said


def test_a_folder_that_a_new_list_no_longer_excludes_is_named(acm, home, project):
    acm("config", "exclude", home, project / "docs")
    (warning,) = acm.json("config", "exclude", project)["problems"]
    assert warning.startswith(f"No longer excluded: {home}. To exclude several")


@pytest.mark.parametrize("folders", [[""], [" "], ["/srv/clients", ""]])
def test_a_blank_folder_to_exclude_is_refused_and_erases_nothing(acm, project, folders):
    chat = ClaudeChat(project, [{"user": "The ferry is slow"}])
    acm("index")
    chat.path.unlink()
    assert "blank" in acm.run("config", "exclude", *folders, code=2).stderr
    assert marks(acm, "ferry") == [("The ferry is slow", None)]


def test_an_import_adds_to_the_folders_that_are_excluded(acm):
    acm("config", "exclude", "/srv/theirs", "/srv/both")
    backup = acm.json("backup")["path"]
    acm("config", "exclude", "/srv/ours", "/srv/both")
    acm("import", backup)
    assert "exclude /srv/ours /srv/both /srv/theirs" in acm("config", "--export")


@pytest.mark.parametrize("way", ["salvage", "import", "restore"])
@pytest.mark.parametrize("is_above", [False, True], ids=["inside", "above"])
def test_an_excluded_chat_does_not_come_back_from_another_archive(
    acm, state, project, tmp_path, way, is_above
):
    turn = {"user": "the ocelot terms", "actions": [{"edit": str(project / "a.py")}]}
    chats = [ClaudeChat(project.parent if is_above else project, [turn])]
    chats.append(ClaudeChat(project.parent, [{"user": "the heron terms"}]))
    acm("index", "--all")
    for chat in chats:
        chat.path.unlink()
    backup = acm.json("backup", "--to", tmp_path)["path"]
    if way == "salvage":
        overwrite(state, root_page(state, "schema"), bytes(PAGE))
    acm("config", "exclude", project)
    if way != "salvage":
        acm(way, backup)
    assert query(state / "chats.sqlite3", "SELECT text FROM events") == ["the heron terms", "Done."]


@pytest.mark.parametrize("line", ["", "chats", "chats --all", "log", "search zebra", "resume"])
def test_in_an_excluded_folder_each_command_says_why_it_has_no_chats(acm, project, line):
    acm("note", "Amounts are integer cents")
    acm("config", "exclude", project)
    done = acm.run(*line.split(), code=None)
    assert (done.stdout + done.stderr).count("not read (`acm config exclude`)") == 1


@pytest.mark.parametrize(
    ("key", "value", "default"), [("agents", "codex", "all"), ("keep_days", "90", "forever")]
)
def test_a_setting_is_cleared_by_the_word_for_its_default(acm, key, value, default):
    unset = acm.json("config", key)
    assert acm.json("config", key, value) != unset
    assert acm.json("config", key, default) == unset


@pytest.fixture(params=["exclude", "keep_days"])
def erasing(acm, project, request):
    """The command for a setting that erases the copy of an old chat, and that chat."""
    chat = ClaudeChat(project, [{"user": "Mind the zebra"}], at=time.time() - 5 * 86400)
    acm("index")
    return ["config", request.param, project if request.param == "exclude" else "2"], chat


def test_a_setting_says_what_it_erases_and_does_not_ask_while_the_agent_has_it(acm, erasing):
    command, _ = erasing
    assert "Erased acm's copy of 1 chat." in on_terminal(acm, *command)
    assert "Erased" not in acm(*command)


def test_a_setting_asks_before_it_erases_the_only_copy(acm, erasing):
    command, chat = erasing
    chat.path.unlink()
    before = acm.json("config")
    assert "Erase 1 chat of which acm has the only copy?" in on_terminal(
        acm, *command, typed="n\n", code=1
    )
    assert acm.json("config") == before
    assert marks(acm, "zebra") == [("Mind the zebra", None)]
    assert "Erased" in on_terminal(acm, *command, typed="y\n")
    assert marks(acm, "zebra") == []


def test_keep_days_does_not_warn_of_a_missing_excluded_folder(acm):
    assert "no folder" in acm.run("config", "exclude", "/srv/clients").stderr
    assert acm.run("config", "keep_days", "90").stderr == ""
