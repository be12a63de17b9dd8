"""Copies that an older acm archived.

They are read again where their transcripts remain, and kept whole where they do not. Each test
starts from the archive in stores/1, whose one copy is made to stand for a chat of this test.
"""

import shutil
from pathlib import PurePosixPath

import pytest

from support import samples
from support.faults import assert_sound
from support.reading import events, hits, listing, move
from support.repos import make_repo
from support.sandbox import TESTS
from support.scenes import ASKED, scene
from support.store import sql

CHAT = "11111111-1111-4111-8111-111111111111"
REQUEST = "user: Plan three days in 京都. Never book a night bus."
ANSWER = "assistant: Day 1 is Fushimi Inari."
FAILURE = "command: make check\n(exit 2)\nno dates"
STORED = [REQUEST, "edit: /home/dev/trip/plan.md", "plan: [ ] Book the ryokan", FAILURE, ANSWER]
FOREIGN = "D:\\Clients\\Bakery"


def in_archive(state, query, *values):
    return sql(state, query, *values, file="chats.sqlite3")


@pytest.fixture(autouse=True)
def old_archive(state, project):
    state.mkdir(parents=True)
    shutil.copyfile(TESTS / "stores/1/chats.sqlite3", state / "chats.sqlite3")
    in_archive(state, "UPDATE roots SET path = ?", str(project))
    in_archive(state, "UPDATE chats SET folder = ?", str(project))


def stand_for(state, agent, chat):
    """Make the old copy that of a chat as it is now, so that only its age calls for rereading."""
    stat = chat.chat.path.stat()
    stamp = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    in_archive(
        state,
        "UPDATE chats SET key = ?, folder = ?, stamp = ?",
        f"{agent}:{chat.id}",
        str(chat.folder),
        stamp,
    )


@pytest.fixture
def misread(project, state):
    """A chat whose old copy lacks what its transcript has, and has what it lacks."""
    chat = scene("claude", project)
    chat.refuse_command("./book bus", "Take the ferry.")
    stand_for(state, "claude", chat)
    return chat


# Where the transcript remains


def test_search_finds_what_the_old_copy_lacked_and_not_what_it_had_wrong(acm, misread, state):
    assert hits(acm, "ferry") == ["user: Take the ferry."]
    assert hits(acm, "Fushimi") == []
    assert_sound(state)


def test_read_does_not_trust_the_old_copy(acm, misread):
    assert events(acm, misread.id) == [
        ASKED,
        "attempt: ./book bus\nrefused",
        "user: Take the ferry.",
    ]


def test_a_chat_is_mended_once(acm, misread):
    assert acm.json("index") == {"chats": 1, "indexed": 1}
    assert acm.json("index") == {"chats": 1, "indexed": 0}


def test_the_mended_copy_outlives_the_transcript(acm, misread):
    acm("index")
    misread.chat.path.unlink()
    assert events(acm, misread.id) == [
        ASKED,
        "attempt: ./book bus\nrefused",
        "user: Take the ferry.",
    ]


def test_every_new_kind_of_event_outlives_the_transcript(acm, project, state):
    chat = scene("claude", project)
    chat.propose("1. Take the ferry", approved=True)
    helper = chat.send_off("Find a hotel.")
    helper.edit("inns.md")
    chat.hear_back(helper, "Found one.")
    chat.open_issue("Book it", "Opened 7")
    stand_for(state, "claude", chat)
    acm("index")
    shutil.rmtree(chat.chat.path.parent)
    assert events(acm, chat.id) == [
        ASKED,
        "assistant (proposal approved): 1. Take the ferry",
        "assistant (to sub-agent): Find a hotel.",
        "edit: inns.md",
        "summary (author sub-agent): Found one.",
        "call: mcp__tracker__create_issue title=Book it\nOpened 7",
    ]


def test_a_chat_that_had_moved_is_filed_where_it_went(acm, project, state, home, tmp_path):
    shed, chat = make_repo(tmp_path / "shed"), scene("claude", project)
    chat.add({"type": "relocated", "sessionId": chat.id, "relocatedCwd": str(shed)})
    chat.chat.path = move(
        chat.chat.path, home / ".claude/projects" / samples.claude_slug(shed) / chat.chat.path.name
    )
    stand_for(state, "claude", chat)
    assert listing(acm) == {}
    chat.chat.path.unlink()
    assert hits(acm.using(cwd=shed), "arrange") == [ASKED]


def test_a_chat_from_another_system_leaves_the_project_that_it_was_filed_under(acm, state):
    stand_for(state, "codex", scene("codex", PurePosixPath(FOREIGN)))
    assert listing(acm) == {}
    assert hits(acm, "arrange | Fushimi") == []
    assert [hit["project"] for hit in acm.json("search", "arrange", "--all")["hits"]] == [FOREIGN]


def test_the_old_copy_stays_when_its_transcript_can_no_longer_be_read(acm, misread):
    misread.chat.path.write_text('{"v":9,"say":"hi"}\n' * 3)
    acm("index")
    misread.chat.path.unlink()
    assert events(acm, misread.id) == STORED


# Where it is gone


def test_a_copy_with_no_transcript_stays_whole(acm, state):
    acm("index")
    assert events(acm, CHAT) == STORED
    assert listing(acm)[CHAT]["ended"] == "limit"
    assert acm.json("resume", CHAT)["failed"] == {
        "command": "make check",
        "exit": 2,
        "output": "no dates",
    }
    assert_sound(state)


@pytest.mark.parametrize(
    ("query", "found"), [("京都", REQUEST), ("Fushimi", ANSWER), ("dates", FAILURE)]
)
def test_a_copy_with_no_transcript_is_found_from_the_first_search_on(acm, query, found):
    assert hits(acm, query) == [found]
    assert hits(acm, query) == [found]


def test_a_copy_with_no_transcript_keeps_its_dates(acm):
    assert listing(acm)[CHAT]["updated"] == "2026-12-25T12:05:06Z"
    assert acm.json("search", "Fushimi")["hits"][0]["at"] == "2026-12-25T12:05:06Z"


def test_a_copy_from_another_system_leaves_the_project_even_with_no_transcript(acm, state):
    in_archive(state, "UPDATE chats SET folder = ?", FOREIGN)
    assert listing(acm) == {}
    assert [hit["project"] for hit in acm.json("search", "Fushimi", "--all")["hits"]] == [FOREIGN]
