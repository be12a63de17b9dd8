"""A long chat is read on from where the last read ended, and gives what reading it afresh gives."""

import os
import time
from contextlib import closing

import pytest

from support.chats import ClaudeChat, CodexChat
from support.growing import AGENTS, LEAST_READ_ON, play
from support.inner import Follower
from support.pi import PiChat
from support.reading import hits, listing
from support.repos import write
from support.scenes import scene
from support.store import sql

DAY = 86400
LISTING = "a line of some file\n" * 2500  # 50 KB
TOKEN = "gh" + "p_" + "Zq7Lm2Xv9Tb4Rk8Wn3Hd6Jc5Fs1Gy0Pa2Ue4"


def looks(count):
    """Yield turns of 50 KB or more each."""
    for number in range(count):
        actions = [{"run": f"cat part{number}.py", "output": LISTING}]
        yield {"user": f"Show part{number}.", "actions": actions, "assistant": "There."}


def bookmarks(state):
    rows = sql(state, "SELECT bookmark FROM bookmarks", file="chats.sqlite3")
    return [text for (text,) in rows]


@pytest.mark.parametrize("agent", AGENTS)
def test_reading_on_gives_what_reading_afresh_gives(agent, project, state, monkeypatch):
    seed = 0  # `make soak` has the others
    read_on = play(agent, seed, project, state, monkeypatch)
    assert read_on >= LEAST_READ_ON or agent == "opencode"  # whose chats are rows of a database


def test_no_bookmark_parts_changes_of_tasks_that_a_rewind_has_joined(project, state, monkeypatch):
    chat = scene("claude", project)
    chat.use("TaskCreate", {"subject": "Pack"}, "Created", {"task": {"id": "1"}})
    before = chat.mark()
    chat.ask("Cancel the trip.")
    chat.rewind(before)
    chat.inject(f"<bash-input>echo {LISTING}</bash-input>")  # long enough to get a bookmark
    with closing(Follower(state, monkeypatch)) as follower:
        follower.readings()
        chat.use("TaskCreate", {"subject": "Book"}, "Created", {"task": {"id": "2"}})
        read_on, afresh = follower.readings()["archive"]
    assert read_on == afresh


@pytest.fixture(params=[ClaudeChat, CodexChat])
def archived(request, acm, project):
    """A chat of a megabyte, with a word near its start, as the archive has read it."""
    turns = [*looks(3), {"user": "Book the ferry."}, *looks(20)]
    chat = request.param(project, turns)
    assert hits(acm, "ferry") == ["user: Book the ferry."]
    return chat


def test_the_archive_reads_only_what_a_chat_has_gained(acm, archived):
    """A word is swapped within the file, where only a new read of it would see that."""
    write(archived.path, archived.path.read_bytes().replace(b"ferry", b"tapir"))
    archived.add([{"user": "And the okapi."}], "limit")
    assert hits(acm, "okapi | ferry") == ["user: And the okapi.", "user: Book the ferry."]
    archived.path.unlink()
    entry = listing(acm)[archived.id]
    assert (entry["first"], entry["ended"]) == ("Show part0.", "limit")


@pytest.mark.parametrize("how", ["another file", "a longer start", "the same size"])
def test_a_chat_that_was_replaced_is_read_afresh(acm, archived, how):
    word = "tapir, please" if how == "a longer start" else "tapir"
    content = archived.path.read_bytes().replace(b"ferry", word.encode())
    if how == "another file":
        write(archived.path.with_suffix(".new"), content).replace(archived.path)
    else:
        write(archived.path, content)
    if how != "the same size":
        archived.add([{"user": "Go on."}])
    assert hits(acm, "tapir") == [f"user: Book the {word}."]


def test_a_rewind_to_before_the_bookmark_abandons_what_came_after(acm, project):
    chat = ClaudeChat(project, looks(3))
    leaf = chat.leaf
    chat.add([{"user": "Book the ferry."}, *looks(20)])
    acm("index")
    chat.leaf = leaf
    chat.add([{"user": "Take the train."}])
    (hit,) = acm.json("search", "ferry")["hits"]
    assert hit["abandoned"]
    assert acm.json("search", "train")["hits"][0]["id"] == f"{chat.id}#10"


def test_a_chat_of_several_stretches_is_archived_whole(acm, project):
    chat = ClaudeChat(project, looks(200))
    assert chat.path.stat().st_size > 17_000_000
    acm("index")
    assert acm.json("index")["indexed"] == 0
    chat.path.unlink()
    messages = acm.json("read", f"{chat.id}#1-9999")["messages"]
    assert [message["n"] for message in messages[:50]] == list(range(1, 51))
    assert acm.json("search", "part199")["hits"][0]["id"] in (f"{chat.id}#598", f"{chat.id}#599")


def test_a_reader_that_was_overtaken_leaves_the_copy_whole(project, state, monkeypatch):
    ClaudeChat(project, looks(5))
    with closing(Follower(state, monkeypatch)) as follower:
        before, after = follower.overtaken()
    assert len(before) == 15
    assert after == before


@pytest.mark.parametrize("turns", [10, 400])
def test_a_long_chat_in_an_unknown_form_does_not_pass_as_empty(acm, project, turns):
    pi = PiChat(project)
    write(pi.path, pi.path.read_bytes().splitlines(keepends=True)[0])
    for _ in range(turns):
        pi.add("message", message={"speaker": "user", "words": LISTING})
    for _ in range(2):
        assert "does not know the form" in acm("index")


def test_no_part_is_kept_of_a_long_chat_that_is_too_old(acm, project, state):
    chat = ClaudeChat(project, looks(200), at=time.time() - 9 * DAY)
    os.utime(chat.path)
    acm("config", "keep_days", "2")
    acm("index")
    assert sql(state, "SELECT count(*) FROM events", file="chats.sqlite3") == [(0,)]
    assert bookmarks(state) == []


def with_forgotten_message(project, words):
    """Return a long chat in which a message was queued hours ago, and never sent."""
    claude = scene("claude", project)
    claude.clock.now -= DAY
    claude.ask("Plan the trip.")
    claude.chat.add(looks(3))
    claude.queue("enqueue", words)
    claude.clock.now += DAY
    claude.ask("Book the ferry.")
    claude.chat.add(looks(20))
    return claude


def test_a_message_that_stays_queued_does_not_hold_the_bookmark_back(acm, project):
    claude = with_forgotten_message(project, "Mind the okapi.")
    acm("index")
    write(claude.chat.path, claude.chat.path.read_bytes().replace(b"ferry", b"tapir"))
    claude.say("Done.")
    assert hits(acm, "ferry | tapir") == ["user: Book the ferry."]  # so it was not read again
    claude.ask("Mind the okapi.")
    assert acm("read", claude.id).count("okapi") == 1
    assert hits(acm, "tapir") == ["user: Book the tapir."]  # as its late sending makes it


def test_a_queued_message_with_a_secret_gets_into_no_bookmark(acm, project, state):
    with_forgotten_message(project, f"Use {TOKEN}")
    acm("index")
    assert TOKEN.encode() not in (state / "chats.sqlite3").read_bytes()


def test_a_bookmark_holds_no_secret_and_goes_with_its_chat(acm, project, state):
    claude = scene("claude", project)
    claude.use("TaskCreate", {"subject": f"Revoke {TOKEN}"}, "Created", {"task": {"id": "1"}})
    claude.use("Bash", {"command": f"serve --token {TOKEN}"}, "", {"backgroundTaskId": "b1"})
    claude.chat.add(looks(10))
    acm("index")
    (bookmark,) = bookmarks(state)
    assert "Revoke [redacted]" in bookmark
    assert "serve --token [redacted]" in bookmark
    acm("forget", claude.id, "--yes")
    assert bookmarks(state) == []
    assert b"Revoke" not in (state / "chats.sqlite3").read_bytes()


def test_a_running_server_reads_only_what_a_neighbour_has_gained(connect, project):
    first = {"user": "Port it.", "actions": [{"edit": "early.py"}]}
    chat = ClaudeChat(project, [*looks(2), first, *looks(20)], "unfinished", at=time.time() - 60)
    codex = connect("codex")

    def editing():
        return [edit["path"] for edit in codex.call("context", full=True)["editing"]]

    assert editing() == ["early.py"]
    write(chat.path, chat.path.read_bytes().replace(b"early.py", b"other.py"))
    chat.add([{"user": "More.", "actions": [{"edit": "late.py"}]}], "unfinished")
    assert editing() == ["early.py", "late.py"]


def test_a_chat_that_is_taken_up_again_after_a_month_is_seen_at_work(connect, project):
    chat = CodexChat(project, looks(1), at=time.time() - 30 * DAY)
    claude = connect("claude")
    assert "editing" not in claude.call("context")
    chat.add([{"at": time.time() - 9, "user": "Go on.", "actions": [{"edit": "a.py"}]}])
    assert [edit["path"] for edit in claude.call("context")["editing"]] == ["a.py"]


def last_request(acm):
    (listed,) = acm.json("chats")["chats"]
    return listed["last"]


def test_geminis_rewind_takes_back_prompts_though_it_reaches_beyond_the_tail(acm, project):
    chat = scene("gemini", project)
    chat.ask("Book the ferry.")
    chat.say("Booked.")
    before = chat.mark()
    chat.ask("Show the timetable.")
    chat.say(LISTING)
    chat.ask("Cancel the ferry.")
    chat.rewind(before)
    chat.save()
    assert last_request(acm) == "Book the ferry."


def test_pis_change_of_branch_leaves_prompts_though_it_reaches_beyond_the_tail(acm, project):
    chat = PiChat(project)
    chat.ask("Book the ferry.")
    before = chat.say("Booked.")
    chat.ask("Show the timetable.")
    chat.say(LISTING)
    chat.ask("Cancel the ferry.")
    chat.say("Cancelled.")
    chat.leaf = before
    chat.add("branch_summary", summary="It was cancelled on another branch.")
    assert last_request(acm) == "Book the ferry."


@pytest.mark.parametrize("answer", ["At nine.", LISTING], ids=["within the tail", "beyond it"])
def test_claudes_rewind_takes_back_prompts_though_none_follows_it(acm, project, answer):
    chat = scene("claude", project)
    chat.ask("Book the ferry.")
    chat.say("Booked.")
    before = chat.mark()
    chat.ask("Show the timetable.")
    chat.say(answer)
    chat.ask("Cancel the ferry.")
    chat.say("Cancelled.")
    chat.rewind(before)
    chat.inject("<command-name>/exit</command-name><command-message>exit</command-message>")
    assert last_request(acm) == "Book the ferry."
