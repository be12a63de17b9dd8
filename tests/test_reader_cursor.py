"""Cursor's three stores, in samples constructed from its documentation and from other readers."""

import json
import sqlite3
from contextlib import closing

import pytest

from support import samples
from support.reading import (
    CURSOR_DONE,
    check_chat,
    cursor_chat,
    cursor_reply,
    cursor_user,
    database,
    ending,
    events,
    jsonl,
    listing,
    move,
)
from support.repos import make_repo, write

LISBON, PACKING = "1b8bbe06-f76b-470d-848b-da6198497dfe", "0898b227-30d5-4afc-9394-d8e4889ece4a"
PLAN = "plan: [x] Draft lisbon.md\n[ ] Book the train"
CHATS = {
    LISBON: (
        "done",
        [
            "user: Plan two days in Lisboa, with pastéis.",
            "assistant: I will look at the folder.",
            "command: ls",
            "edit: lisbon.md",
            PLAN,
            "assistant: lisbon.md has both days.",
            "user: Make day 2 Sintra and remember that.",
            "edit: lisbon.md",
            "assistant: Day 2 is Sintra. The train is still to book.",
        ],
    ),
    "499e0d7e-3f2f-45a7-afb4-d114388bcb0a": (
        "limit",
        [
            "user: Price the hotels.",
            "assistant: Asking a subagent.",
            "assistant (to sub-agent): Hotel prices: List hotel prices.",
            "summary (author sub-agent): About 90 € a night.",
        ],
    ),
    "149603e6-c035-4636-aa8d-a23f624db945": (
        "done",
        ["user: What does plan.md say about day 1?", "assistant: Day 1 is Belém."],
    ),
    PACKING: (
        "done",
        [
            "user: Write packing.md for a rainy week ☔.",
            "assistant: Writing the list.",
            "edit: packing.md",
            "assistant: packing.md is ready.",
        ],
    ),
}
IN_EDITOR = [  # it keeps a command's output, but only the current plan
    "user: Plan two days in Lisboa, with pastéis.",
    "assistant: I will look at the folder.",
    "command: ls\nplan.md",
    "edit: lisbon.md",
    "assistant: lisbon.md has both days.",
    "user: Make day 2 Sintra and remember that.",
    "edit: lisbon.md",
    "assistant: Day 2 is Sintra. The train is still to book.",
    PLAN,
]


@pytest.fixture
def editor(project):
    """The editor's database, alone."""
    return next(
        path for path in samples.install(project, "cursor-ide") if path.name == "state.vscdb"
    )


@pytest.fixture
def blobs(project):
    """The CLI's store, alone."""
    return next(path for path in samples.install(project, "cursor-cli") if path.name == "store.db")


@pytest.fixture
def transcripts(project, home):
    return home / ".cursor/projects" / samples.cursor_slug(project) / "agent-transcripts"


@pytest.mark.parametrize("chat", CHATS)
def test_sample(acm, project, chat):
    samples.install(project, "cursor")
    check_chat(acm, chat, *CHATS[chat])


def test_each_id_is_listed_once_without_drafts_and_sub_agents(acm, project):
    samples.install(project, "cursor")
    found = listing(acm)
    assert {chat: one["ended"] for chat, one in found.items()} == {
        chat: one[0] for chat, one in CHATS.items()
    }
    assert (found[LISBON]["title"], found[PACKING]["title"]) == ("Lisboa plan", "Packing list")


# Transcripts


@pytest.mark.parametrize(
    ("last", "ended"),
    [
        (CURSOR_DONE, "done"),
        ({"type": "turn_ended", "status": "aborted"}, "interrupted"),
        ({"type": "turn_ended", "status": "error", "error": "User aborted request"}, "interrupted"),
        ({"type": "turn_ended", "status": "error", "error": "Connection failed"}, "unfinished"),
        (cursor_user("And then?"), "unfinished"),
        (cursor_reply("", ("Shell", {"command": "ls"})), "unfinished"),
    ],
)
def test_endings(acm, project, last, ended):
    assert (
        ending(acm, cursor_chat(project, cursor_user("go"), cursor_reply("Going."), last)) == ended
    )


def test_edits_and_merged_to_dos(acm, project):
    todos = [
        {"id": "1", "content": "A", "status": "pending"},
        {"id": "2", "content": "B", "status": "pending"},
    ]
    calls = [
        ("Delete", {"path": f"{project}/a"}),
        ("ApplyPatch", f"*** Begin Patch\n*** Add File: {project}/b\n+x\n*** End Patch"),
        ("Read", {"path": f"{project}/c"}),
        ("CallDynamicTool", {"namespace": "acm", "toolName": "read", "arguments": {"path": "d"}}),
        ("TodoWrite", {"merge": False, "todos": todos}),
        ("TodoWrite", {"merge": True, "todos": [{"id": "1", "status": "completed"}]}),
    ]
    chat = cursor_chat(project, cursor_user("go"), cursor_reply("[REDACTED]", *calls), CURSOR_DONE)
    check_chat(
        acm,
        chat,
        "done",
        ["user: go", "edit: a", "edit: b", "plan: [ ] A\n[ ] B", "plan: [x] A\n[ ] B"],
    )


def test_a_prompt_may_hold_the_tags_that_wrap_it(acm, project):
    typed = "Why is <user_query>this</user_query> [REDACTED]?"
    assert events(acm, cursor_chat(project, cursor_user(typed))) == [f"user: {typed}"]


@pytest.mark.parametrize(
    "spell", [str.lower, lambda slug: slug.replace("my-app", "my_app"), "private-{}".format]
)
def test_other_spellings_of_the_slug(acm, tmp_path, spell):
    folder = make_repo(tmp_path / "Big my_app")
    chat = cursor_chat(folder, cursor_user("go"), slug=spell(samples.cursor_slug(folder)))
    assert listing(acm.using(cwd=folder))[chat]["folder"] == str(folder)


def test_a_flat_file_is_a_chat_and_a_lone_ending_is_not(acm, project, transcripts):
    cursor_chat(project, CURSOR_DONE)
    write(transcripts / "flat.jsonl", jsonl([cursor_user("go")]))
    write(transcripts / "flat.txt", "user:\nan older copy\n")
    assert [(chat, one["first"]) for chat, one in listing(acm).items()] == [("flat", "go")]


@pytest.mark.parametrize(
    "arguments", ["  path: {}/a.md", "  path={}/a.md", '  {{"path":"{}/a.md"}}']
)
def test_edits_in_the_text_form(acm, project, transcripts, arguments):
    call = f"[Tool call] Write\n{arguments.format(project)}\n[Tool result] Write\n"
    write(
        transcripts / "old.txt",
        f"user:\n<user_query>\ngo\n</user_query>\n\nassistant:\n{call}\nassistant:\nDone.\n",
    )
    check_chat(acm, "old", "done", ["user: go", "edit: a.md", "assistant: Done."])


def test_a_rewritten_transcript_replaces_what_was_read_before(connect, project):
    server = connect("codex")
    chat = cursor_chat(
        project, cursor_user("Visit Porto"), cursor_reply("A long answer about Porto."), CURSOR_DONE
    )
    assert server.call("resume", chat=chat)["ended"] == "done"
    cursor_chat(project, cursor_user("Visit Faro"), chat=chat)
    assert server.call("read", id=chat)["messages"] == [
        {"n": 1, "role": "user", "text": "Visit Faro"}
    ]
    assert [(one["first"], one["ended"]) for one in server.call("chats")["chats"]] == [
        ("Visit Faro", "unfinished")
    ]


def test_a_transcript_with_only_an_ending_gives_way_to_another_store(acm, project, blobs):
    cursor_chat(project, CURSOR_DONE, chat=PACKING)
    assert events(acm, PACKING) == CHATS[PACKING][1]


# The CLI's store


@pytest.mark.parametrize(
    ("place", "variable"),
    [(".config/cursor", ""), ("x/cursor", "XDG_CONFIG_HOME"), ("x", "CURSOR_CONFIG_DIR")],
)
def test_a_moved_cli_store(acm, home, blobs, place, variable):
    move(home / ".cursor/chats", home / place / "chats")
    assert list(listing(acm.using(env={variable: home / "x"} if variable else {}))) == [PACKING]


def test_without_meta_json_the_folder_is_told_by_its_hash(acm, project, tmp_path, blobs):
    blobs.with_name("meta.json").unlink()
    assert listing(acm)[PACKING]["folder"] == str(project)
    assert not listing(acm.using(cwd=tmp_path))


@pytest.mark.parametrize(
    ("extra", "listed"), [({}, [PACKING]), ({"subagentInfo": {"parent": "x"}}, [])]
)
def test_the_stores_own_meta_may_be_plain_and_may_mark_a_sub_agent(acm, blobs, extra, listed):
    with database(blobs) as db:
        db.execute("UPDATE meta SET value = ?", [json.dumps({"agentId": PACKING, **extra})])
    assert list(listing(acm)) == listed


@pytest.mark.parametrize("extra", [{"isSubagent": True}, {"hasConversation": False}])
def test_meta_json_may_say_that_it_is_no_chat(acm, project, blobs, extra):
    write(blobs.with_name("meta.json"), json.dumps({"cwd": str(project), **extra}))
    assert not listing(acm)


def test_a_store_is_indexed_again_when_its_log_grows_but_not_for_being_read(acm, blobs):
    with database(blobs) as db:
        db.execute("PRAGMA journal_mode = WAL")
    assert [acm.json("index")["indexed"] for _ in range(2)] == [1, 0]
    with closing(sqlite3.connect(blobs, isolation_level=None)) as cursor_itself:
        cursor_itself.execute("INSERT INTO blobs VALUES ('new', x'00')")
        assert [acm.json("index")["indexed"] for _ in range(2)] == [1, 0]


def test_an_encrypted_store_is_a_problem(acm, blobs):
    with database(blobs) as db:
        db.execute("UPDATE meta SET value = ?", [json.dumps({"blobEncryptionKey": "k"})])
        db.execute("UPDATE blobs SET data = x'00ff10'")
    (problem,) = acm.json("chats")["problems"]
    assert "encrypted" in problem
    assert "0 chats can be searched" in acm("index")


# The editor's database


def test_sample_in_the_editor_alone(acm, editor):
    assert list(listing(acm)) == [LISBON]
    check_chat(acm, LISBON, "done", IN_EDITOR)


def test_xdg_config_home_moves_the_editors_database(acm, home, editor):
    assert list(
        listing(acm.using(env={"XDG_CONFIG_HOME": move(home / ".config", home / "x")}))
    ) == [LISBON]


def test_the_editors_older_index(acm, editor):
    with database(editor) as db:
        headers = [
            json.loads(value)
            for (value,) in db.execute("SELECT value FROM composerHeaders").fetchall()
        ]
        db.execute("DROP TABLE composerHeaders")
        db.execute(
            "INSERT INTO ItemTable VALUES ('composer.composerHeaders', ?)",
            [json.dumps({"allComposers": headers})],
        )
    assert list(listing(acm)) == [LISBON]


def test_a_header_with_no_folder_is_placed_by_its_workspace(acm, editor):
    with database(editor) as db:
        db.execute("UPDATE composerHeaders SET value = '{}'")
    assert list(listing(acm)) == [LISBON]


def test_the_editors_sub_agents_are_not_chats(acm, editor):
    with database(editor) as db:
        db.execute("UPDATE composerHeaders SET isSubagent = 1")
    assert not listing(acm)


def test_a_missing_bubble_and_a_failed_edit_are_passed_over(acm, editor):
    with database(editor) as db:
        db.execute("DELETE FROM cursorDiskKV WHERE value LIKE '%has both days%'")
        db.execute(
            "UPDATE cursorDiskKV SET value = replace(value, 'completed', 'error')"
            " WHERE value LIKE '%edit_file%'"
        )
    assert events(acm, LISBON) == [
        one for one in IN_EDITOR if "both days" not in one and not one.startswith("edit")
    ]
