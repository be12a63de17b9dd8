"""The list of a project's chats."""

import time

import pytest

from support import samples
from support.chats import ClaudeChat, CodexChat, iso
from support.reading import listing, simple_chat
from support.samples import EVERY


def test_no_chats_is_an_empty_object(connect):
    assert connect("codex").call("chats") == {}


def test_an_entry(connect, project):
    at = int(time.time()) - 600
    chat = CodexChat(project, [{"user": "Plan\n  the trip"}, {"user": "More", "at": at}], "limit")
    expected = {
        "agent": "codex",
        "chat": chat.id,
        "updated": iso(at).replace(".000", ""),
        "folder": str(project),
    }
    rest = {"branch": "main", "first": "Plan the trip", "last": "More", "ended": "limit"}
    assert connect("claude").call("chats") == {"chats": [expected | rest]}


def test_every_agents_chats_come_in_one_list_those_at_a_limit_first_and_then_the_newest(
    acm, project
):
    samples.install(project)
    found = list(listing(acm, "--limit", 50).values())
    assert {chat["agent"] for chat in found} == set(EVERY)
    order = [(chat["ended"] == "limit", chat["updated"]) for chat in found]
    assert order == sorted(order, reverse=True)
    assert len(listing(acm)) == 20
    stopped = [chat for chat in found if chat["ended"] == "limit"]
    assert list(listing(acm, "--limit", len(stopped)).values()) == stopped


def test_source_takes_an_agents_name_as_people_write_it(connect, project):
    chats, server = {agent: simple_chat(agent, project, "go") for agent in EVERY}, connect()
    for name, agent in [*zip(EVERY, EVERY), ("Claude Code", "claude"), ("cursor-agent", "cursor")]:
        assert [chat["chat"] for chat in server.call("chats", source=name)["chats"]] == [
            chats[agent]
        ]
    assert "codex" in server.error("chats", source="codx")["message"]


def test_twenty_unless_asked_and_never_over_the_budget(connect, project):
    chats = [
        ClaudeChat(project, [{"user": "京都 " * 500}], at=1_700_000_000 + number).id
        for number in range(90)
    ]
    server = connect()
    assert [chat["chat"] for chat in server.call("chats")["chats"]] == chats[:-21:-1]
    found = server.call("chats", limit=1000)
    assert len(server.text.encode()) <= 16_000
    assert [chat["chat"] for chat in found["chats"]] == chats[::-1][: len(found["chats"])]
    assert len(found["chats"]) + found["cut"]["chats"] == 90


@pytest.mark.parametrize("limit", [-1, "many", [3]])
def test_a_bad_limit_is_refused(connect, limit):
    assert "limit" in connect().error("chats", limit=limit)["message"]


def test_a_running_server_sees_chats_come_change_and_go(connect, project):
    server, chat = connect(), CodexChat(project, [{"user": "go"}], "unfinished")
    assert [one["ended"] for one in server.call("chats")["chats"]] == ["unfinished"]
    chat.add([{"user": "on"}], "limit")
    ClaudeChat(project, [{"user": "new"}], at=time.time())
    assert [one["ended"] for one in server.call("chats")["chats"]] == ["limit", "done"]
    chat.path.unlink()
    assert [one["first"] for one in server.call("chats")["chats"]] == ["new"]


def test_a_chat_shows_its_thread_and_the_callers_own_is_marked(connect, project):
    own, other = (simple_chat("codex", project, "go") for _ in range(2))
    server = connect("codex", own)
    thread = server.call("context", thread="Trains")["thread"]
    found = {
        chat["chat"]: (chat.get("thread"), chat.get("own"))
        for chat in server.call("chats")["chats"]
    }
    assert found == {own: (thread, True), other: (None, None)}


def test_a_secret_in_the_first_message_is_redacted_before_the_message_is_cut(acm, project):
    chat = simple_chat("claude", project, "word " * 29 + "ghp_" + "Ab1" * 12)
    assert listing(acm)[chat]["first"] == "word " * 29 + "[redacted]"


def test_the_list_for_people_has_no_escape_sequences(acm, project):
    chat = ClaudeChat(project, [{"user": "Plan \x1b[2Jthe \x1b]0;x\x07trip"}], "limit")
    shown = acm("chats")
    assert all(word in shown for word in ("claude", chat.id[:8], "Plan the", "limit", "ago"))
    assert not set(shown) & {"\x1b", "\x07"}


def test_the_ids_shown_to_people_tell_the_chats_apart(acm, project):
    samples.install(project, "codex")
    shown = [word for word in acm("chats").split() if word.startswith("01a2")]
    assert [acm.json("resume", word)["chat"] for word in shown] == list(listing(acm))


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
def test_an_entry_has_the_branch_that_its_agent_recorded(acm, project, form):
    chat = form(project, [{"user": "go"}], branch="feature/trains")
    assert listing(acm)[chat.id]["branch"] == "feature/trains"
