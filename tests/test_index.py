"""The index of chats: what it holds, how it keeps up, and what outlives the agents' own files."""

import json
import os
import pty
import re
import subprocess

import pytest

from support.chats import FORMS, ClaudeChat, CodexChat
from support.faults import assert_sound, holding, query, under
from support.repos import git, make_repo
from support.sandbox import until

# Every look at the clock finds 50 ms gone, so that a few chats stand for a long history.
SLOW_MACHINE = "import itertools, time\ntime.monotonic = itertools.count(0, 0.05).__next__\n"


def found(acm, words):
    return sorted(hit["text"] for hit in acm.json("search", words, "--limit", "50").get("hits", ()))


def turns(*texts):
    return [{"user": text} for text in texts]


@pytest.mark.parametrize("form", FORMS)
def test_it_holds_words_commands_paths_and_failures_but_no_bulk_output(acm, project, state, form):
    actions = [
        {"run": "cat timetable", "output": "bulkword\n" * 500},
        {
            "run": "make voyage",
            "output": "earlyword\n" + "compiling\n" * 2000 + "error: lateword",
            "exit": 2,
        },
        {"edit": "src/harbour.py"},
    ]
    FORMS[form](project, [{"user": "askedword", "assistant": "answeredword", "actions": actions}])
    for word in ("askedword", "answeredword", "timetable", "voyage", "lateword", "harbour.py"):
        assert word in "".join(found(acm, word))
    for word in ("bulkword", "earlyword", "environment_context", "Follow the instructions"):
        assert holding(state, word) == []


def test_only_what_changed_is_indexed_again(acm, project):
    chats = [form(project, turns("kiosk one")) for form in FORMS.values()]
    assert acm.json("index") == {"chats": 3, "indexed": 3}
    assert acm.json("index") == {"chats": 3, "indexed": 0}
    chats[0].add(turns("kiosk two"))
    assert acm.json("index") == {"chats": 3, "indexed": 1}
    assert found(acm, "two") == ["kiosk two"]


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_was_rewritten_is_noticed_though_its_size_and_time_are_the_same(
    acm, project, form
):
    chat = FORMS[form](project, turns("kiosk north", "kiosk east"))
    acm("index")
    before = chat.path.stat()
    chat.path.write_bytes(chat.path.read_bytes().replace(b"north", b"south"))
    os.utime(chat.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert found(acm, "south") == ["kiosk south"]
    assert [hit.get("abandoned") for hit in acm.json("search", "north")["hits"]] == [True]


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_shrank_is_noticed(acm, project, state, form):
    chat = FORMS[form](project, turns("kiosk north"))
    size = chat.path.stat().st_size
    chat.add(turns("kiosk east"))
    acm("index")
    os.truncate(chat.path, size)
    assert [hit.get("abandoned") for hit in acm.json("search", "kiosk")["hits"]] == [None, True]
    assert acm.json("read", f"{chat.id}#3", code=1)["error"] == "not_found"
    assert_sound(state)


def test_a_line_that_is_half_written_is_picked_up_once_it_is_whole(acm, project):
    chat = ClaudeChat(project, turns("kiosk north", "kiosk east"))
    whole = chat.path.read_bytes()
    chat.path.write_bytes(whole[: whole.index(b"kiosk east") + 7])
    assert found(acm, "kiosk") == ["kiosk north"]
    chat.path.write_bytes(whole)
    assert found(acm, "kiosk") == ["kiosk east", "kiosk north"]


def test_a_first_search_answers_from_the_newest_chats_and_the_rest_follows(acm, project, state):
    for number in range(30):
        ClaudeChat(project, turns(f"kiosk {number:02}"), at=1_700_000_000 + number * 60)
    first = under(acm, SLOW_MACHINE).json("search", "kiosk", "--limit", "50")
    assert first["indexing"]["total"] == 30
    assert 0 < first["indexing"]["done"] < 30
    assert "kiosk 29" in [hit["text"] for hit in first["hits"]]
    # The index is completed with no further call.
    until(lambda: query(state / "chats.sqlite3", "SELECT count(*) FROM chats") == [30])
    assert "indexing" not in acm.json("search", "kiosk")


def test_progress_shows_on_a_terminal_only(acm, project):
    CodexChat(project, turns("kiosk"))
    assert acm.run("index").stderr == ""
    for _ in range(3):
        CodexChat(project, turns("kiosk"))
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        assert acm.start("index", stderr=stderr).wait(60) == 0
        assert re.search(rb"#.* 1/3 ", shown.read(4096))


def test_several_processes_index_at_once(acm, project, state):
    for number in range(30):
        ClaudeChat(project, turns(*(f"kiosk {number} {turn}" for turn in range(10))))
    commands = [("index",), ("index", "--all"), ("search", "kiosk")] * 2
    for process in [acm.start(*command, stderr=subprocess.STDOUT) for command in commands]:
        assert (output := process.communicate(timeout=60)[0]) and process.returncode == 0, output
    for table, count in {"chats": 30, "events": 600, "event_words": 600}.items():
        assert query(state / "chats.sqlite3", f"SELECT count(*) FROM {table}") == [count]
    assert_sound(state)


def test_all_covers_every_project_and_keeps_them_apart(acm, project, tmp_path):
    other = make_repo(tmp_path / "other")
    (other / "web").mkdir()
    for folder in (project, other / "web"):
        CodexChat(folder, turns(f"kiosk in {folder.name}"))
    assert acm.json("index", "--all") == {"chats": 2, "indexed": 2}
    assert acm.json("index", "--repo", other) == {"chats": 1, "indexed": 0}
    assert found(acm, "kiosk") == ["kiosk in trip"]
    assert found(acm.using(cwd=other), "kiosk") == ["kiosk in web"]


@pytest.mark.parametrize("form", FORMS)
def test_a_chat_that_its_agent_deleted_is_still_listed_searched_and_resumed(acm, project, form):
    actions = [
        {"edit": "plan.md"},
        {"plan": [["Pay", "pending"]]},
        {"run": "make", "output": "boom", "exit": 2},
    ]
    chat = FORMS[form](
        project, [{"user": "Book the gondola", "assistant": "On it.", "actions": actions}], "limit"
    )
    commands = [("resume", chat.id), ("chats",), ("search", "gondola"), ("read", f"{chat.id}#1-5")]
    before = [acm.json(*command) for command in commands]
    chat.path.unlink()
    acm("index")
    assert [acm.json(*command) for command in commands] == before
    assert (before[0]["ended"], before[0]["failed"]["output"]) == ("limit", "boom")


def test_a_transcript_that_is_emptied_does_not_wipe_the_copy(acm, project):
    chat = ClaudeChat(project, turns("Book the gondola"))
    acm("index")
    chat.path.write_bytes(b"")
    assert found(acm, "gondola") == ["Book the gondola"]


def test_a_removed_worktrees_chats_stay_in_the_project(acm, project, tmp_path):
    git(project, "worktree", "add", "--quiet", tmp_path / "side")
    chat = CodexChat(tmp_path / "side", turns("Book the gondola"))
    acm("index")
    git(project, "worktree", "remove", tmp_path / "side")
    chat.add(turns("Pay for the gondola"))
    acm("index", "--all")
    assert found(acm, "gondola") == ["Book the gondola", "Pay for the gondola"]


def test_a_moved_project_keeps_its_chats(acm, project, tmp_path):
    chat = CodexChat(project, turns("Book the gondola"))
    acm("index")
    moved = acm.using(cwd=project.rename(tmp_path / "voyage"))
    assert found(moved, "gondola") == ["Book the gondola"]
    assert moved.json("resume")["chat"] == chat.id


def test_the_end_of_a_turn_indexes_the_chat_unasked(acm, project, state):
    chat = ClaudeChat(project, turns("Book the gondola"))
    acm(
        "hook",
        "stop",
        "--harness",
        "claude",
        stdin=json.dumps({"session_id": chat.id, "cwd": str(project)}),
    )
    until(lambda: holding(state, "gondola"))


def test_indexing_leaves_the_agents_files_as_they_were(acm, project):
    chats = [form(project, turns("kiosk")) for form in FORMS.values()]
    before = [(chat.path.read_bytes(), chat.path.stat().st_ctime_ns) for chat in chats]
    assert acm.json("index")["indexed"] == 3
    assert [(chat.path.read_bytes(), chat.path.stat().st_ctime_ns) for chat in chats] == before
