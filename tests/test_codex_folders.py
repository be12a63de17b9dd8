"""How acm tells whose each of Codex's files is, without going through those of every project."""

import json
import time

import pytest

from support import samples
from support.chats import CodexChat
from support.reading import database, listing, move
from support.repos import make_repo, write

CLOCK_TICK = 2.1  # seconds, before which a folder's time does not show that it is unchanged
DAY = 86400


def turns(request):
    return [{"user": request, "assistant": "Done."}]


def test_an_index_that_lags_hides_no_chat(acm, project, home, tmp_path):
    others = [CodexChat(tmp_path, turns("other")) for _ in range(55)]
    indexed, fresh = CodexChat(project, turns("indexed")), CodexChat(project, turns("fresh"))
    rows = [
        {"id": chat.id, "rollout_path": str(chat.path), "cwd": str(chat.folder)}
        for chat in [*others, indexed]
    ]
    gone = {"id": "gone", "rollout_path": f"{home}/gone.jsonl", "cwd": str(project)}
    with database(home / ".codex/state_5.sqlite") as db:
        samples.index_threads(db, [*rows, gone])
    assert listing(acm).keys() == {indexed.id, fresh.id}


def test_of_two_indexes_the_one_with_the_higher_version_counts(acm, project, home, tmp_path):
    before = make_repo(tmp_path / "before")
    chat = CodexChat(before, turns("moved"))
    for version, folder in [(9, before), (10, project)]:
        with database(home / f".codex/state_{version}.sqlite") as db:
            samples.index_threads(db, [{"id": chat.id, "cwd": str(folder)}])
    assert listing(acm).keys() == {chat.id}


@pytest.fixture
def many_elsewhere(acm, home, tmp_path):
    """More chats than Codex's index ever lacks, so that acm caches their folders."""
    (home / ".cache/acm").unlink()  # all tests share the folder that it leads to
    other = make_repo(tmp_path / "other")
    return [CodexChat(other, turns("other")) for _ in range(55)]


def test_without_an_index_another_projects_chats_are_opened_only_once(acm, project, many_elsewhere):
    own = CodexChat(project, turns("own"))
    assert listing(acm).keys() == {own.id}
    many_elsewhere[0].path.write_text("This would be reported, if it were read.\n")
    assert "problems" not in acm.json("chats")


def test_cached_folders_hide_no_new_chat_and_keep_no_deleted_one(
    acm, project, home, many_elsewhere
):
    first, starting = CodexChat(project, turns("first")), CodexChat(project, turns("starting"))
    content = starting.path.read_bytes()
    starting.path.write_bytes(b"")
    assert listing(acm).keys() == {first.id}
    starting.path.write_bytes(content)
    later = CodexChat(project, turns("later"))
    many_elsewhere[0].path.unlink()
    assert listing(acm).keys() == {first.id, starting.id, later.id}
    cache = home / ".cache/acm/codex-folders.json"
    assert later.id in cache.read_text() and many_elsewhere[0].id not in cache.read_text()
    assert cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    ['{"half', "[1]", '{"files": {"/work": [7, []], "/x": 7}, "stamps": 7}', "folder", "flat"],
)
def test_a_damaged_cache_of_folders_changes_nothing(acm, project, home, many_elsewhere, damage):
    own = CodexChat(project, turns("own"))
    cache = home / ".cache/acm/codex-folders.json"
    if damage == "folder":
        cache.mkdir(parents=True)
    else:
        write(cache, json.dumps({str(own.path): 7}) if damage == "flat" else damage)
    assert listing(acm).keys() == {own.id}


def test_a_cached_folder_that_is_gone_is_read_again(acm, project, tmp_path, many_elsewhere):
    """After moving a project, people rewrite its path in Codex's files."""
    before = make_repo(tmp_path / "before")
    chat = CodexChat(before, turns("moved"))
    assert not listing(acm)
    before.rename(tmp_path / "after")
    chat.path.write_text(chat.path.read_text().replace(str(before), str(project)))
    assert listing(acm).keys() == {chat.id}


def test_among_many_files_an_unknown_one_is_reported_each_time(acm, project, many_elsewhere):
    many_elsewhere[0].path.write_text("No chat.\n")
    for _ in range(2):
        (problem,) = acm.json("chats")["problems"]
        assert many_elsewhere[0].path.name in problem


# ---- A cache that is trusted, as nothing has changed for a while ---------------------------------


@pytest.fixture
def settled(acm, project, home, many_elsewhere):
    """The project's one chat, after acm has cached it and Codex's index has listed them all."""
    own = CodexChat(project, turns("own"))
    rows = [{"id": chat.id, "cwd": str(chat.folder)} for chat in [*many_elsewhere, own]]
    with database(home / ".codex/state_5.sqlite") as db:
        samples.index_threads(db, rows)
    time.sleep(CLOCK_TICK)
    assert listing(acm).keys() == {own.id}
    return own


def test_while_nothing_changes_the_cache_alone_says_which_files_there_are(acm, home, settled):
    cache = home / ".cache/acm/codex-folders.json"
    saved = json.loads(cache.read_text())
    del saved["files"][str(settled.folder)]
    cache.write_text(json.dumps(saved))
    assert not listing(acm)
    del saved["files"]  # which is plainly damage
    cache.write_text(json.dumps(saved))
    assert listing(acm).keys() == {settled.id}


@pytest.mark.parametrize("days_ago", [0, 3, 400])
def test_a_new_chat_is_found_whichever_days_folder_it_is_in(acm, project, settled, days_ago):
    at = settled.path.stat().st_mtime - days_ago * DAY
    new = CodexChat(project, turns("new"), at=at)
    assert listing(acm).keys() == {settled.id, new.id}


def test_a_chat_is_followed_into_codexs_archive(acm, home, settled):
    move(settled.path, home / ".codex/archived_sessions" / settled.path.name)
    assert listing(acm).keys() == {settled.id}


def test_a_chat_that_the_index_has_moved_goes_to_its_new_project(
    acm, project, home, many_elsewhere, settled
):
    coming = many_elsewhere[0]
    with database(home / ".codex/state_5.sqlite") as db:
        db.execute("UPDATE threads SET cwd = ? WHERE id = ?", (str(project), coming.id))
        db.execute("UPDATE threads SET cwd = ? WHERE id = ?", (str(coming.folder), settled.id))
    assert listing(acm).keys() == {coming.id}


def test_another_codex_home_is_not_answered_from_the_cache(acm, home, tmp_path, settled):
    index = home / ".codex/state_5.sqlite"
    write(tmp_path / "second/sessions/README", "")
    (tmp_path / "second" / index.name).write_bytes(index.read_bytes())
    assert not listing(acm.using(env={"CODEX_HOME": str(tmp_path / "second")}))
