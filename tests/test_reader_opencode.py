"""OpenCode's database, in 1.x and 2.x, and the files that came before it."""

import json
import time

import pytest

from support import samples
from support.reading import (
    OpenCodeStore,
    check_chat,
    database,
    ending,
    events,
    limits_first,
    listing,
    move,
    opencode_tool,
)
from support.repos import write

CHATS = {
    "ses_d533d461cffe75s3o0ho8cgApM": (
        "done",
        [
            "user: Work out the budget for the trip.",
            "assistant (to sub-agent): Find rail fare:"
            " Find the rail fare from Tokyo and report it.",
            "summary (author sub-agent): ¥14,170 each way.",
            "assistant: The rail fare is ¥14,170 each way.",
            "user: Write it down in budget.md, using the plan.",
            "edit: budget.md",
            "summary: ## Objective\n- Work out the trip budget in budget.md.\n\n"
            "## Work State\n- The rail fare is ¥14,170 each way.\n- Hotels are not priced yet.",
            "assistant: budget.md has the rail fare. Hotels are next.",
        ],
    ),
    "ses_d533dd583ffeRQCO4YhjMrOo0F": (
        "limit",
        [
            "user: Write a packing list in packing.md.",
            "assistant: Starting with clothes.",
            "edit: packing.md",
        ],
    ),
    "ses_d533ea117ffeX7U8PlrXtC4tny": (
        "done",
        [
            "user: Plan three days in Kyōto (京都) and write it to plan.md.",
            "assistant: I'll check what is here.",
            "plan: [ ] Draft plan.md\n[ ] Book the ryokan",
            "command: ls -a\n.\n..\n.git",
            "edit: plan.md",
            "assistant: I wrote plan.md with three days.",
            'user: Swap Nara for "Uji", and remember that.',
            "edit: plan.md",
            "plan: [x] Draft plan.md\n[ ] Book the ryokan",
            "assistant: Day 3 is now Uji 🍵. The ryokan is still to book.",
        ],
    ),
}
DATA = ".local/share/opencode"


@pytest.fixture
def store():
    return OpenCodeStore(1, 2)


@pytest.fixture
def chat(store, project):
    """A chat of 1.x whose first turn is still open."""
    session = store.session(project)
    store.message(session, "user", "Plan it")
    return session


@pytest.mark.parametrize("name", CHATS)
def test_sample(acm, project, name):
    samples.install(project, "opencode")
    check_chat(acm, name, *CHATS[name])


def test_sample_of_2x(acm, project):
    samples.install(project, "opencode2")
    (chat,) = listing(acm)
    expected = [
        "user: Plan three days in Kyōto (京都) and write it to plan.md.",
        "assistant: I'll check what is here.",
        "command: sleep 3; ls -a\n.\n..\n.git",
        "edit: plan.md",
        "edit: plan.md",
        "assistant: I wrote plan.md.",
        "user: Now write a packing list.",
    ]
    check_chat(acm, chat, "limit", expected)


def test_samples_are_listed_with_their_titles_and_without_the_child(acm, project):
    samples.install(project, "opencode")
    found = listing(acm)
    assert list(found) == limits_first(CHATS)
    assert [one["ended"] for one in found.values()] == ["limit", "done", "done"]
    assert [one["title"] for one in found.values()] == [
        "Packing list",
        "Trip budget",
        "Kyōto trip plan",
    ]


@pytest.mark.parametrize(
    ("place", "env"),
    [
        ("data/opencode/opencode.db", {"XDG_DATA_HOME": "{home}/data"}),
        ("odd #1?/100%.db", {"OPENCODE_DB": "{home}/odd #1?/100%.db"}),
        (f"{DATA}/work.db", {"OPENCODE_DB": "work.db"}),
        (f"{DATA}/opencode-dev.db", {}),
    ],
)
def test_a_moved_database(acm, project, home, place, env):
    samples.install(project, "opencode")
    move(home / DATA / "opencode.db", home / place)
    moved = acm.using(env={name: value.format(home=home) for name, value in env.items()})
    assert list(listing(moved)) == limits_first(CHATS)


def test_what_is_still_in_the_log_of_a_running_opencode_is_read(acm, project, store):
    with database(store.path) as running:
        running.execute("SELECT * FROM session").fetchall()
        chat = store.session(project)
        store.message(chat, "user", "Only in the log")
        assert store.path.with_name("opencode.db-wal").stat().st_size
        assert events(acm, chat) == ["user: Only in the log"]


def test_a_session_with_no_messages_is_no_chat(acm, project, store):
    store.session(project)
    store.session(project, "session_v2", title=None)
    assert not listing(acm)


@pytest.mark.parametrize(
    ("reply", "ended"),
    [
        ({"finish": "stop"}, "done"),
        ({"finish": "tool-calls"}, "unfinished"),
        ({}, "unfinished"),
        ({"error": {"name": "MessageAbortedError", "data": {"message": "Aborted"}}}, "interrupted"),
        (
            {"error": {"name": "APIError", "data": {"message": "Slow down", "statusCode": 429}}},
            "limit",
        ),
        (
            {"error": {"name": "APIError", "data": {"message": "Bad gateway", "statusCode": 502}}},
            "unfinished",
        ),
    ],
)
def test_endings(acm, store, chat, reply, ended):
    store.message(chat, "assistant", **reply)
    assert ending(acm, chat) == ended


def test_only_typed_text_is_the_users(acm, store, chat):
    hidden = [{"type": "text", "text": "injected", flag: True} for flag in ("synthetic", "ignored")]
    store.message(chat, "user", *hidden, '"a" or "b"', summary={"diffs": []})
    store.message(chat, "user", *hidden)
    assert events(acm, chat) == ["user: Plan it", 'user: "a" or "b"']


def test_only_edits_that_worked_count(acm, project, store, chat):
    moved = {"files": [{"filePath": f"{project}/c", "type": "move", "movePath": f"{project}/d"}]}
    parts = [
        opencode_tool("write", {"filePath": "a"}),
        opencode_tool("edit", {"filePath": "failed"}, "error", error="Not found"),
        opencode_tool("edit", {"filePath": "pending"}, "running"),
        opencode_tool("read", {"filePath": "read"}),
        opencode_tool("apply_patch", {}, metadata=moved),
        {"type": "patch", "files": [f"{project}/somebody-elses"]},
    ]
    store.message(chat, "assistant", *parts)
    attempts = [
        "attempt: edit failed\nNot found",
        "attempt: edit pending\nstarted, but no result was recorded",
    ]
    check_chat(
        acm, chat, "unfinished", ["user: Plan it", "edit: a", *attempts, "edit: c", "edit: d"]
    )


def test_a_failed_command(acm, store, chat):
    store.message(
        chat,
        "assistant",
        opencode_tool("bash", {"command": "make"}, output="boom\n", metadata={"exit": 2}),
    )
    assert acm.json("resume", chat)["failed"] == {"command": "make", "exit": 2, "output": "boom"}


def test_an_answer_to_the_question_tool_is_the_users(acm, store, chat):
    asked = opencode_tool(
        "question", {"questions": [{"question": "Which city?"}]}, metadata={"answers": [["Nara"]]}
    )
    store.message(chat, "assistant", asked)
    assert events(acm, chat) == ["user: Plan it", "assistant: Which city?", "user: Nara"]


def test_undo_hides_messages_that_are_still_stored_even_from_a_running_server(
    acm, connect, store, chat
):
    store.message(chat, "assistant", "Planned.", finish="stop")
    undone = store.message(chat, "user", "Delete it")
    store.message(chat, "assistant", opencode_tool("write", {"filePath": "a"}))
    server = connect("codex")
    assert server.call("resume", chat=chat)["files"] == ["a"]
    with database(store.path) as db:
        db.execute("UPDATE session SET revert = ?", [json.dumps({"messageID": undone})])
    assert [message["text"] for message in server.call("read", id=chat)["messages"]] == [
        "Plan it",
        "Planned.",
    ]
    check_chat(acm, chat, "done", ["user: Plan it", "assistant: Planned."])


def test_the_rows_of_2x(acm, project, store):
    chat = store.session(project, "session_v2", title=None)
    store.row(
        store.session(project, "session_v2", parent_id=chat), "user", text="A sub-agent's task"
    )
    store.row(chat, "user", text="Plan it")
    store.row(chat, "system", text="injected")
    store.row(chat, "synthetic", text="injected")
    store.row(chat, "compaction", summary="We chose Nara.")
    state = {"status": "error", "input": {"path": "a"}, "error": {"message": "Read-only"}}
    failed = {"type": "tool", "name": "write", "state": state}
    content = [{"type": "reasoning", "text": "Hm."}, failed, {"type": "text", "text": "Planned."}]
    store.row(chat, "assistant", content=content, finish="stop")
    store.row(chat, "idle", outcome="succeeded")
    assert list(listing(acm)) == [chat]
    expected = [
        "user: Plan it",
        "summary: We chose Nara.",
        "attempt: edit a\nRead-only",
        "assistant: Planned.",
    ]
    check_chat(acm, chat, "done", expected)


@pytest.mark.parametrize("newer", ["1.x", "2.x"])
def test_after_an_upgrade_the_newer_copy_of_a_chat_wins(acm, project, store, newer):
    old, new = (time.time() - (60 if version == newer else 600) for version in ("1.x", "2.x"))
    chat = store.session(project, at=old)
    store.message(chat, "user", "1.x", at=old)
    store.row(store.session(project, "session_v2", at=new, id=chat), "user", at=new, text="2.x")
    assert [one["first"] for one in listing(acm).values()] == [newer]


def write_old_chat(home, project, chat, **keys):
    files = {
        f"session/p/{chat}": {
            "id": chat,
            "directory": str(project),
            "time": {"updated": 1_700_000_002_000},
            **keys,
        },
        f"message/{chat}/msg_1": {
            "id": "msg_1",
            "role": "user",
            "time": {"created": 1_700_000_001_000},
        },
        f"message/{chat}/msg_2": {"id": "msg_2", "role": "assistant", "finish": "stop"},
        "part/msg_1/prt_1": {"type": "text", "text": "From the files"},
        "part/msg_2/prt_2": opencode_tool("write", {"filePath": "a"}),
        "part/msg_2/prt_3": {"type": "text", "text": "Done."},
    }
    for name, content in files.items():
        write(home / DATA / f"storage/{name}.json", json.dumps(content, indent=2))


def test_the_older_files(acm, project, home):
    write_old_chat(home, project, "ses_old")
    write_old_chat(home, project, "ses_child", parentID="ses_old")
    assert list(listing(acm)) == ["ses_old"]
    check_chat(acm, "ses_old", "done", ["user: From the files", "edit: a", "assistant: Done."])


def test_a_chat_in_both_the_files_and_the_database_is_one(acm, project, home, chat):
    write_old_chat(home, project, chat)
    assert [one["first"] for one in listing(acm).values()] == ["Plan it"]
