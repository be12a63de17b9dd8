"""Kilo's chats, which are in OpenCode's form and must not be taken for OpenCode's."""

import pytest

from support import samples
from support.reading import (
    OpenCodeStore,
    check_chat,
    hits,
    listing,
    move,
    opencode_tool,
    simple_chat,
)

CHAT = "ses_d521c4e76ffenOnF63ly1UX6Y5"
DATABASE = ".local/share/kilo/kilo.db"
EVENTS = [
    "user: Plan a trip.\n@write b.md hi\n@shell touch c.md\n@call ping {}\n@say done",
    "edit: b.md",
    "command: touch c.md\n(no output)",
    "assistant: done",
    "user: Plan a trip.\n@shell touch d.md\n@say refused",
    "command: touch d.md\n(no output)",
    "assistant: refused",
    "user: Plan a trip.\n@sleep 20\n@say late",
    "user: Plan a trip.\n@say again",
    "assistant: again",
    "user: Plan a trip.\n@limit",
]
OPENCODES_MARKS = {"OPENCODE": "1", "OPENCODE_PID": "77"}
KILOS_MARKS = {"KILO": "1", "KILO_PID": "77", "OPENCODE": "1"}


def agents(acm, *flags):
    return {chat: one["agent"] for chat, one in listing(acm, *flags).items()}


def test_sample(acm, project):
    samples.install(project, "kilo")
    # Kilo retries a spent limit in silence, and records nothing of it.
    check_chat(acm, CHAT, "unfinished", EVENTS)
    assert listing(acm)[CHAT]["title"] == "Scripted chat"


def test_its_chats_and_opencodes_stay_apart(acm, project, connect):
    samples.install(project, "kilo")
    other = simple_chat("opencode", project, "Paint the kiosk")
    assert agents(acm) == {CHAT: "kilo", other: "opencode"}
    server = connect("codex")
    for source, chat in {"kilo": CHAT, "Kilo CLI": CHAT, "opencode": other}.items():
        assert [one["chat"] for one in server.call("chats", source=source)["chats"]] == [chat]
    assert hits(acm, "kiosk") == ["user: Paint the kiosk"]


def test_each_ones_variable_moves_only_its_own_database(acm, project, home, tmp_path):
    samples.install(project, "kilo")
    other = simple_chat("opencode", project, "Paint the kiosk")
    assert agents(acm.using(env={"OPENCODE_DB": tmp_path / "none.db"})) == {CHAT: "kilo"}
    moved = move(home / DATABASE, tmp_path / "moved.db")
    assert agents(acm.using(env={"KILO_DB": moved})) == {CHAT: "kilo", other: "opencode"}


def test_xdg_data_home_moves_the_chats(acm, project, home, tmp_path):
    samples.install(project, "kilo")
    move(home / DATABASE, tmp_path / "kilo/kilo.db")
    assert agents(acm.using(env={"XDG_DATA_HOME": tmp_path})) == {CHAT: "kilo"}


def test_the_calling_chat_is_looked_for_in_its_own_database(connect, project, home):
    def calling():
        store = OpenCodeStore()
        chat = store.session(project)
        store.message(chat, "assistant", opencode_tool("acm_context", {"full": True}, "running"))
        return store, chat

    store, kilos = calling()
    move(store.path, home / DATABASE)
    _, opencodes = calling()
    for agent, chat, env in ("kilo", kilos, KILOS_MARKS), ("opencode", opencodes, OPENCODES_MARKS):
        working = connect(agent, env=env).call("context", full=True)["working"]
        assert [(one["agent"], one["chat"]) for one in working if one.get("own")] == [(agent, chat)]


@pytest.mark.parametrize(
    ("env", "agent"),
    [(KILOS_MARKS, "kilo"), (KILOS_MARKS | OPENCODES_MARKS, "kilo"), (OPENCODES_MARKS, "opencode")],
)
def test_a_shell_with_both_agents_marks_is_kilos(acm, env, agent):
    note = acm.using(env=env).json("note", "Use tabs")["id"]
    assert acm.json("read", note)["by"] == agent


def test_the_setting_agents_tells_their_shells_apart(acm, project):
    chat = simple_chat("codex", project, "Paint the kiosk")
    acm("config", "agents", "kilo")
    assert acm.using(env=KILOS_MARKS).json("resume", chat)["chat"] == chat
    assert acm.using(env=OPENCODES_MARKS).json("resume", chat, code=1)["error"] == "not_allowed"
