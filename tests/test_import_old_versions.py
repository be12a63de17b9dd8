"""Coming from agent-cowork-memory: the chats of 0.3's threads, 0.2's store, and its own `acm`."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

from support.chats import CodexChat
from support.repos import snapshot, write
from support.sharing import hook, notes, texts

MAY, JUNE = "2026-05-01T10:00:00Z", "2026-06-01T10:00:00Z"
THREAD = "t_00000000aaaa"


def database(path, **tables):
    """Write tables, each given as its usual row and then how each of its rows differs."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with closing(sqlite3.connect(path)) as db, db:
        for name, (usual, *rows) in tables.items():
            db.execute(f"CREATE TABLE {name} ({', '.join(usual)})")
            values = [list((usual | row).values()) for row in rows or [{}]]
            db.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(usual))})", values)
    return path


def nothing_in(columns):
    return dict.fromkeys(columns.split())


@pytest.fixture
def chats(project):
    first = CodexChat(project, [{"user": "A ticket costs 41 crowns."}], at=time.time() - 9000)
    return first.id, CodexChat(project, [{"user": "Children pay less."}]).id


@pytest.fixture
def version_3(project, state, chats):
    ours = {"project_id": "p", "thread_id": THREAD}
    session = {"id": "", "chat": "", "harness": "codex", "folder": str(project), **ours}
    note = {"id": "n_00000000bbbb", "session_id": "s1", "harness": "codex", "tier": "long", **ours}
    return database(
        state / "acm.sqlite3",
        projects=[{"id": "p", "root": str(project)}],
        threads=[
            {"id": THREAD, "project_id": "p", "name": "Fares", "status": "open", "updated_at": MAY}
        ],
        sessions=[
            session | {"started_at": MAY, "last_seen_at": MAY},
            *({"id": f"s{number}", "chat": chat} for number, chat in enumerate([*chats, None])),
        ],
        events=[{"thread_id": THREAD, "session_id": "s1", "at": MAY, "kind": "joined", "text": ""}],
        notes=[
            note
            | {"body": "Fares are crowns", "created_at": MAY}
            | nothing_in("expires_at replaced_by")
        ],
    )


@pytest.fixture
def version_2(project, state, chats):
    task = f"acm_{THREAD}"
    session = {"id": "", "native_id": "", "project_id": "p", "harness": "codex"}
    session |= {"working_directory": str(project), "active_task_id": task}
    state_of_task = {"goal": None, "summary": "Adults are done.", "next_action": "Children."}
    memory = {"id": "", "body": "", "project_id": "p", "task_id": task, "author_session_id": "s1"}
    memory |= {"tier": "long", "created_at": MAY}
    memory |= nothing_in("source supersedes_id expires_at forgotten_at superseded_at promoted_at")
    job = {"id": "acm_j_00000000cccc", "caller_session_id": "s0", "kind": "claude", "state": "done"}
    job |= {"summary": "Times", "task": "Write the timetable", "result": "Zebra written"}
    return database(
        state / "state.sqlite3",
        projects=[{"id": "p", "git_common_dir": str(project / ".git")}],
        sessions=[
            session | {"attached_at": MAY, "last_seen_at": MAY},
            *({"id": f"s{number}", "native_id": chat} for number, chat in enumerate(chats)),
        ],
        tasks=[
            {"id": task, "project_id": "p", "title": "Fares", "status": "open", "updated_at": MAY}
            | state_of_task
            | nothing_in("owner_session_id blockers")
        ],
        memories=[
            memory,
            {"id": "acm_n_000001", "body": "Fares are euros", "superseded_at": JUNE},
            {"id": "acm_n_000002", "body": "Fares are crowns", "supersedes_id": "acm_n_000001"},
            {"id": "acm_n_000003", "body": "Forgotten there", "forgotten_at": JUNE},
            {"id": "acm_n_000004", "body": "Dogs?", "tier": "short", "promoted_at": JUNE},
            {"id": "acm_n_000005", "body": "Dogs ride free", "source": "acm_n_000004"},
            {"id": "acm_n_000006", "body": "Its successor is gone", "superseded_at": JUNE},
            {"id": "acm_n_000007", "body": "Expired", "tier": "short", "expires_at": JUNE},
        ],
        delegations=[
            job | {"started_at": MAY, "finished_at": JUNE},
            {},
            {"id": "acm_j_00000000dddd", "state": "starting"},
        ],
    )


@pytest.fixture(params=["version_2", "version_3"])
def either(request):
    return request.getfixturevalue(request.param)


def test_threads_keep_their_chats(acm, connect, chats, either):
    acm("import")
    assert [chat["thread"]["id"] for chat in acm.json("chats")["chats"]] == [THREAD, THREAD]
    handoff = connect("claude").call("resume", chat=chats[1])
    assert handoff["thread"] == {"id": THREAD, "name": "Fares"}
    assert "41 crowns" in json.dumps(handoff)
    note = acm.json("search", "fares", "--in", "notes")["hits"][0]["id"]
    assert acm.json("read", note)["chat"] == chats[1]


def test_a_chat_keeps_the_thread_that_it_has_here(acm, connect, chats, either):
    codex = connect("codex", chats[1])
    own = codex.call("context", thread="Children")["thread"]
    acm("import")
    assert codex.call("context")["thread"] == own


def test_version_2_comes_with_its_history_its_jobs_and_its_checkpoints(acm, version_2):
    before = version_2.read_bytes()
    assert acm("import", version_2) == "Imported 6 notes and 1 job.\n"
    assert texts(acm) == ["Dogs ride free", "Fares are crowns"]
    ended = {
        key: note.get("replaced_by") or note.get("state")
        for key, note in notes(acm, "--history").items()
    }
    assert [ended.get(f"n_00000{number}") for number in (1, 3, 4, 6, 7)] == [
        "n_000002",
        None,
        "n_000005",
        "retracted",
        "expired",
    ]
    assert "So far: Adults are done. · Next: Children." in acm("read", THREAD)
    assert acm.json("search", "zebra")["hits"][0]["id"] == "j_00000000cccc"
    assert (acm("import"), version_2.read_bytes()) == ("Nothing was new.\n", before)


def test_the_brief_of_a_job_of_version_2_is_not_the_users_words(acm, project):
    chat = CodexChat(project, [{"user": "[acm job acm_j_00000000cccc] A claude chat asked."}])
    assert acm.json("chats")["chats"][0]["job"] == "j_00000000cccc"
    assert acm.json("read", f"{chat.id}#1")["messages"][0]["role"] == "summary"


def test_an_old_store_is_said_to_be_waiting_until_it_is_imported(acm, connect, home, either):
    def told():
        bare = [acm(), acm.using(cwd=home)()]
        return [*bare, acm("context"), acm("doctor", code=None), str(connect().call("context"))]

    assert f"{either}. `acm import` brings" in acm()
    hook(acm, "start")
    assert [text for text in told() if str(either) not in text] == []
    acm("import")
    assert [text for text in told() if "acm import" in text] == []


def test_both_versions_come_in_one_run(acm, version_2, version_3):
    acm("import")
    assert texts(acm) == ["Dogs ride free", "Fares are crowns", "Fares are crowns"]


# Its program, which is also called acm


@pytest.fixture
def other_acm(sandbox):
    program = write(sandbox.bin / "acm", "#!/bin/sh\ntouch ~/started\n")
    program.chmod(0o755)
    return program


def test_setup_and_doctor_notice_the_other_program(acm, home, other_acm):
    (home / ".cursor").mkdir()
    assert f"{other_acm}, is another program" in acm("setup", "cursor", "--scope", "project")
    checks = acm.json("doctor", code=1)["checks"]
    states = {
        check["subject"]: check["state"] for check in checks if str(other_acm) in check["text"]
    }
    assert states == {"cursor": "problem", "acm": "note"}
    assert "is another program" in acm("setup", "cursor")
    assert "started" not in snapshot(home)


@pytest.mark.parametrize("form", ["copy", "wrapper"])
def test_this_acm_on_path_is_not_taken_for_it(acm, other_acm, form):
    wrapper = f'#!/bin/sh\nexec python3 {acm.script} "$@"\n'.encode()
    write(other_acm, wrapper if form == "wrapper" else acm.script.read_bytes())
    assert "problems" not in acm.json("setup", "cursor", "--scope", "project")
    assert "PATH" not in acm("doctor")


def test_its_entry_through_uvx_is_named_and_not_run(acm, home):
    entry = {"command": "/opt/bin/uvx", "args": ["agent-cowork-memory", "mcp"]}
    write(home / ".cursor/mcp.json", json.dumps({"mcpServers": {"acm": entry}}))
    assert "still agent-cowork-memory's" in acm("doctor", code=1)
