"""Which chat is calling.

It is told on every call by that agent's own means, and never guessed to be another's.
"""

import json
import os
import time

import pytest

from support.mcp import STATELESS
from support.reading import OpenCodeStore, gemini_chat, opencode_tool
from support.repos import write

NAMING = ["codex", "claude", "copilot", "opencode2", "vscode"]
HOLD = {"hold": ["README.md"], "full": True}


def who(client, **arguments):
    """The agent and the chat (None when it cannot be told) that acm takes the caller for."""
    (own,) = (
        one for one in client.call("context", full=True, **arguments)["working"] if one.get("own")
    )
    return own["agent"], own.get("chat")


@pytest.mark.parametrize("protocol", [None, STATELESS])
@pytest.mark.parametrize("agent", NAMING)
def test_agents_that_name_their_chat(connect, agent, protocol):
    assert who(connect(agent, "one", protocol=protocol)) == (agent.rstrip("2"), "one")


@pytest.mark.parametrize("agent", [*NAMING, "opencode", "gemini", "cursor", None])
def test_two_chats_side_by_side_stay_two(connect, agent):
    first, second = connect(agent), connect(agent)
    assert "busy" not in first.call("context", **HOLD)
    assert [one["path"] for one in second.call("context", **HOLD)["busy"]] == ["README.md"]
    assert "busy" not in first.call("context", **HOLD)


@pytest.mark.parametrize("agent", ["codex", "opencode2", "vscode"])
def test_one_server_can_serve_two_chats(connect, agent):
    server = connect(agent, "one")
    server.call("context", **HOLD)
    server.chat = "two"
    assert [one["chat"] for one in server.call("context", **HOLD)["busy"]] == ["one"]


def test_a_chat_keeps_its_thread_when_its_server_is_started_again(connect):
    first = connect("codex", "one")
    thread = first.call("context", thread="Trains")["thread"]
    first.close()
    assert connect("codex", "one").call("context")["thread"] == thread


def codex_meta(thread, session, **turn):
    return {"threadId": thread, "sessionId": session, "x-codex-turn-metadata": turn}


@pytest.mark.parametrize(
    ("meta", "chat"),
    [
        (codex_meta("sub", "root", thread_source="subagent", parent_thread_id="root"), "root"),
        (codex_meta("fork", "fork", forked_from_thread_id="base"), "fork"),
        (codex_meta(None, None, session_id="old"), "old"),
        (codex_meta(7, ["x"], session_id={}), None),
    ],
)
def test_codex(connect, meta, chat):
    server = connect("codex", env={"CODEX_THREAD_ID": "of-another-window"})
    server.meta = meta
    assert who(server) == ("codex", chat)


@pytest.mark.parametrize("moved", [False, True])
def test_claudes_pid_file_is_read_on_every_call_and_the_variable_is_the_fallback(
    connect, home, tmp_path, moved
):
    server = connect("claude", "stale", env={"CLAUDE_CONFIG_DIR": tmp_path} if moved else {})
    path = (tmp_path if moved else home / ".claude") / f"sessions/{os.getpid()}.json"
    write(path.with_stem("999999999"), json.dumps({"sessionId": "of-another-process"}))
    for content, chat in [
        ('{"sessionId":"one"}', "one"),
        ('{"sessionId":"cleared"}', "cleared"),
        ('{"sess', "stale"),
    ]:
        write(path, content)
        assert who(server) == ("claude", chat)


def test_claudes_pid_file_is_found_behind_a_wrapper(connect, home, tmp_path, acm):
    wrapper = write(
        tmp_path / "wrap.py",
        f"import subprocess, sys\nsubprocess.run({acm.argv()!r} + sys.argv[1:])\n",
    )
    write(home / f".claude/sessions/{os.getpid()}.json", '{"sessionId":"one"}')
    assert who(connect("claude", "stale", script=wrapper)) == ("claude", "one")


@pytest.mark.parametrize(
    ("agent", "harness"),
    [("gemini", ""), ("cursor", ""), ("opencode", ""), (None, "claude"), (None, "copilot")],
)
def test_an_inherited_variable_is_believed_only_for_its_own_client(connect, agent, harness):
    env = {
        "CLAUDECODE": "1",
        "CLAUDE_CODE_SESSION_ID": "parent",
        "COPILOT_AGENT_SESSION_ID": "parent",
    }
    assert who(connect(agent, env=env, flags=("--harness", harness) if harness else ()))[1] is None


def test_the_clients_name_counts_for_more_than_the_entry_that_started_the_server(connect):
    server = connect(None, "one", flags=("--harness", "copilot"), opened=False)
    server.caller = server.caller._replace(name="Visual Studio Code")
    server.meta = {"vscode.conversationId": "local"}
    server.open()
    assert who(server) == ("vscode", "local")


# OpenCode 1.x and Gemini CLI name no chat, but have written the call down by the time it arrives.


def calling(agent, folder, tool="context", arguments=None, finished=False, age=0):
    """A chat whose last record is this call."""
    arguments, at = arguments or {"full": True}, time.time() - age
    if agent == "opencode":
        store = OpenCodeStore()
        chat = store.session(folder, at=at)
        call = opencode_tool(f"acm_{tool}", arguments, "completed" if finished else "running")
        store.message(chat, "assistant", call, at=at)
        return chat
    call = {
        "name": f"mcp_acm_{tool}",
        "args": arguments,
        "status": "success" if finished else "scheduled",
    }
    chat = gemini_chat(
        folder, {"type": "gemini", "toolCalls": [call]}, {"$set": {}}, slug=folder.name
    )
    (path,) = (folder.home() / ".gemini/tmp").glob(f"*/chats/*{chat[:8]}.jsonl")
    os.utime(path, (at, at))
    return chat


@pytest.mark.parametrize("agent", ["opencode", "gemini"])
class TestCallsOnDisk:
    def test_the_tool_the_arguments_and_the_project_must_all_match(
        self, connect, project, tmp_path, agent
    ):
        server = connect(agent)
        calling(agent, project, tool="chats")
        calling(agent, project, arguments={"full": False})
        calling(agent, project, finished=True)
        calling(agent, tmp_path)
        assert who(server) == (agent, None)
        chat = calling(agent, project, arguments={"full": True, "wait_for_previous": True})
        assert who(server, wait_for_previous=True) == (agent, chat)

    def test_the_server_follows_a_change_of_chat(self, connect, project, agent):
        server, first = connect(agent), calling(agent, project, age=10)
        assert who(server) == (agent, first)
        second = calling(agent, project)
        assert who(server) == (agent, second)

    def test_two_chats_that_make_the_same_call_at_once_are_not_guessed_between(
        self, connect, project, agent
    ):
        server, start = connect(agent), time.time()
        for _ in range(2):
            calling(agent, project, age=time.time() - start)
        assert who(server) == (agent, None)

    def test_the_call_of_a_run_that_was_killed_long_ago_is_not_ours(self, connect, project, agent):
        calling(agent, project, age=3 * 86400)
        assert who(connect(agent)) == (agent, None)


def test_opencodes_sub_agents_work_for_the_chat_that_started_them(connect, project):
    store = OpenCodeStore(1, 2)
    old, new = store.session(project), store.session(project, "session_v2")
    grandchild = store.session(project, parent_id=store.session(project, parent_id=old))
    store.message(grandchild, "assistant", opencode_tool("acm_context", {"full": True}, "running"))
    assert who(connect("opencode")) == ("opencode", old)
    assert who(connect("opencode2", store.session(project, "session_v2", parent_id=new))) == (
        "opencode",
        new,
    )


def test_a_damaged_database_leaves_the_caller_a_chat_of_its_own(connect):
    write(OpenCodeStore().path, "not a database" * 100)
    assert who(connect("opencode")) == ("opencode", None)


@pytest.mark.parametrize(
    ("env", "holder"),
    [
        ({"CODEX_THREAD_ID": "one"}, ("codex", "one")),
        ({"CLAUDECODE": "1", "CLAUDE_CODE_SESSION_ID": "one"}, ("claude", "one")),
        ({"COPILOT_AGENT_SESSION_ID": "one"}, ("copilot", "one")),
        (
            {"CODEX_THREAD_ID": "one", "CLAUDECODE": "1", "CLAUDE_CODE_SESSION_ID": "two"},
            ("cli", None),
        ),
        ({}, ("cli", None)),
    ],
)
def test_a_command_in_an_agents_shell_is_that_chats(acm, env, holder):
    (held,) = acm.using(env=env).json("context", "--hold", "README.md")["held"]
    assert (held["agent"], held.get("chat")) == holder
