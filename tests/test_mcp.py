"""The MCP server.

Both eras, framing, errors, roots, prompts, long calls, budgets, and how it starts and ends.
"""

import copy
import json
import random
import signal
import subprocess

import pytest

from support import standin as do
from support.chats import CodexChat
from support.faults import under
from support.mcp import CALLERS, META, STATELESS, Client, tool_object
from support.repos import make_repo, snapshot
from support.sandbox import process, until

HANDSHAKES = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]
ERAS = ["2025-11-25", STATELESS]
ENVELOPE = {f"{META}protocolVersion": STATELESS, f"{META}clientCapabilities": {}}
TOOLS = {  # the required arguments, and the others
    "context": ("", "hold thread done full"),
    "note_add": ("text", "tier supersedes section scope sources"),
    "note_mark": ("id as", "reason"),
    "note_search": ("query", "limit in"),
    "read": ("id", ""),
    "chats": ("", "source limit"),
    "resume": ("", "source chat about"),
    "record": ("action_type summary outcome", "event_key metadata"),
    "delegate": ("summary tasks", "seconds"),
    "delegate_wait": ("", "seconds"),
    "job": ("id action", "text"),
}


def rpc(method, id=..., **params):
    return {
        "jsonrpc": "2.0",
        "method": method,
        **({} if id is ... else {"id": id}),
        "params": params,
    }


def is_silent(client):
    """Whether the next reply is the one to a ping that is sent now."""
    client.send(rpc("ping", "marker"))
    return client.reply() == {"jsonrpc": "2.0", "id": "marker", "result": {}}


def progress(client):
    return [
        one["params"] for one in client.notifications if one["method"] == "notifications/progress"
    ]


@pytest.fixture
def gate(standin, tmp_path):
    """A Codex that works until this file exists."""
    standin("codex", do.wait_for(tmp_path / "gate"), do.say("The hotel is booked."))
    return tmp_path / "gate"


def begin_waiting(client):
    id = client.begin("delegate", summary="Book", tasks=[{"to": "codex", "task": "Book the hotel"}])
    until(lambda: progress(client))
    return id


# Opening


@pytest.mark.parametrize("revision", HANDSHAKES)
def test_a_handshake_revision_is_echoed_and_served(connect, revision):
    client = connect(protocol=revision)
    assert client.opening["protocolVersion"] == revision
    assert client.opening["serverInfo"]["name"] == "acm"
    assert client.opening["capabilities"] == {"tools": {}, "prompts": {}}
    assert client.request("ping")["result"] == {}
    assert (
        client.call("read", id=client.call("note_add", text="Use tabs")["id"])["text"] == "Use tabs"
    )
    assert client.tools().keys() == TOOLS.keys()
    assert not any(
        field in line for line in client.lines for field in (b"resultType", b"ttlMs", b"cacheScope")
    )


@pytest.mark.parametrize("asked", [STATELESS, "1999-01-01", None, ["2025-06-18"]])
def test_any_other_revision_gets_the_newest_handshake(connect, asked):
    reply = connect(opened=False).request(
        "initialize", {"protocolVersion": asked, "capabilities": {}}
    )
    assert reply["result"]["protocolVersion"] == "2025-11-25"


def test_stateless_results_have_their_type_and_only_lists_are_cached(connect):
    client = connect(protocol=STATELESS)
    assert set(client.opening["supportedVersions"]) == {*HANDSHAKES, STATELESS}
    assert client.opening["capabilities"] == {"tools": {}, "prompts": {}}
    cached = [
        client.opening,
        *(client.request(method)["result"] for method in ("tools/list", "prompts/list")),
    ]
    fresh = [
        client.request(method, {"name": name})["result"]
        for method, name in (
            ("tools/call", "context"),
            ("tools/call", "read"),
            ("prompts/get", "continue"),
        )
    ]
    assert {result["resultType"] for result in cached + fresh} == {"complete"}
    assert all(result["ttlMs"] >= 0 and result["cacheScope"] == "private" for result in cached)
    assert not any(result.keys() & {"ttlMs", "cacheScope"} for result in fresh)


@pytest.mark.parametrize("era", ERAS)
def test_nothing_depends_on_an_opening(connect, era):
    assert (
        connect(protocol=era, opened=False).call("note_add", text="Use tabs")["id"].startswith("n_")
    )


def test_one_process_serves_both_eras(connect):
    client = connect()
    stateless = client.request("tools/list", {"_meta": ENVELOPE})["result"]
    older = client.request("tools/list", {"_meta": {"progressToken": 1}})["result"]
    assert stateless["resultType"] == "complete"
    assert older == {"tools": stateless["tools"]}


def test_stateless_refusals(connect):
    client = connect(opened=False)
    error = client.request(
        "tools/list", {"_meta": ENVELOPE | {f"{META}protocolVersion": "2099-01-01"}}
    )["error"]
    assert (error["code"], error["data"]["requested"]) == (-32022, "2099-01-01")
    assert STATELESS in error["data"]["supported"]
    assert (
        client.request("tools/list", {"_meta": {f"{META}protocolVersion": STATELESS}})["error"][
            "code"
        ]
        == -32602
    )
    assert client.request("ping", {"_meta": ENVELOPE})["error"]["code"] == -32601


def test_a_subscription_is_acknowledged_and_left_open(connect):
    client = connect(protocol=STATELESS)
    id = client.ask("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    (notice,) = until(lambda: client.notifications)
    assert notice["method"] == "notifications/subscriptions/acknowledged"
    assert notice["params"] == {"_meta": {f"{META}subscriptionId": id}, "notifications": {}}
    client.cancel(id)
    assert is_silent(client)


@pytest.mark.parametrize("era", ERAS)
def test_the_first_line_of_the_instructions_stands_alone(connect, era):
    first = connect(protocol=era).opening["instructions"].splitlines()[0]
    assert first.endswith(".") and "context" in first and "resume" in first


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.empty_home
def test_starting_has_no_side_effects(connect, sandbox, project, era):
    before = snapshot(project)
    client = connect("claude", protocol=era)
    client.tools()
    client.request("prompts/get", {"name": "continue"})
    assert [one.pid for one in sandbox.processes()] == [client.process.pid]
    assert client.close() == 0
    assert (list(sandbox.home.iterdir()), list(sandbox.tmp.iterdir()), snapshot(project)) == (
        [],
        [],
        before,
    )
    assert client.stderr == ""


# Tools and prompts


def test_the_tools_keep_the_interface(connect):
    tools = connect().tools()
    for name, (required, optional) in TOOLS.items():
        schema = tools[name]["inputSchema"]
        assert set(schema.get("required", ())) == set(required.split()), name
        assert schema["properties"].keys() >= {*required.split(), *optional.split(), "repo_path"}, (
            name
        )
        assert tools[name]["description"] and "outputSchema" not in tools[name]
        hints = [
            tools[name]["annotations"][f"{hint}Hint"]
            for hint in ("readOnly", "destructive", "idempotent")
        ]
        assert {type(hint) for hint in [*hints, tools[name]["annotations"]["openWorldHint"]]} == {
            bool
        }
    assert {name for name in tools if tools[name]["annotations"]["destructiveHint"]} == {
        "delegate",
        "job",
    }
    assert not any(
        tools[name]["annotations"]["readOnlyHint"] for name in ("note_add", "note_mark", "record")
    )


def test_every_client_gets_the_same_list_within_its_budget(connect):
    clients = [connect(), *map(connect, ("codex", "claude", "gemini")), connect(protocol=STATELESS)]
    clients.append(connect(flags=("--harness", "some-new-agent")))
    lists = [list(client.tools().values()) for client in clients]
    assert all(tools == lists[0] for tools in lists)
    assert max(len(client.lines[-1]) for client in clients) <= 7500


@pytest.mark.parametrize("agent", CALLERS)
def test_a_note_is_signed_by_the_agent_that_connected(connect, agent):
    client = connect(agent)
    note = client.call("read", id=client.call("note_add", text="Use tabs")["id"])
    assert note["by"] == (client.caller.harness or "test-client")


def test_a_result_is_compact_and_unescaped(connect):
    client = connect()
    found = client.call("read", id=client.call("note_add", text="去京都 🚄")["id"])
    assert client.text == json.dumps(found, ensure_ascii=False, separators=(",", ":"))
    assert all(value not in ("", [], {}, None) for value in found.values())


def test_unknown_arguments_are_ignored_and_arguments_may_be_absent(connect):
    client = connect()
    note = client.call("note_add", text="Use tabs", colour="red", tier=None)["id"]
    assert (
        tool_object(client.request("tools/call", {"name": "context"})["result"])["notes"][0]["id"]
        == note
    )


def test_bad_arguments_are_a_result_that_names_them(connect):
    client = connect()
    for tool, arguments, named in [
        ("note_add", {}, "text"),
        ("note_add", {"text": " \n"}, "text"),
        ("note_add", {"text": 7}, "text"),
        ("note_add", {"text": "a", "tier": "medium"}, "long"),
        ("note_add", {"text": "a", "repo_path": ["a"]}, "repo_path"),
        ("note_mark", {"id": "n_0", "as": "liked"}, "confirmed"),
        ("note_search", {}, "query"),
        ("note_search", {"query": "a", "limit": True}, "limit"),
        ("note_search", {"query": "a", "limit": -1}, "limit"),
        ("context", {"hold": "a.py"}, "hold"),
        ("context", {"hold": [1]}, "hold"),
        ("context", {"done": "yes"}, "done"),
        ("chats", {"source": "clippy"}, "codex"),
        (
            "record",
            {"action_type": "test", "summary": "a", "outcome": "b", "metadata": []},
            "metadata",
        ),
        ("delegate", {"summary": "a", "tasks": []}, "tasks"),
        ("delegate", {"summary": "a", "tasks": [{"to": "codex"}]}, "task"),
    ]:
        assert named in client.error(tool, **arguments)["message"], (tool, arguments)
    assert "notes" not in client.call("context")


@pytest.mark.parametrize("era", ERAS)
def test_the_continue_prompt(connect, era):
    client = connect(protocol=era)
    (prompt,) = client.request("prompts/list")["result"]["prompts"]
    assert prompt["name"] == "continue" and not any(one["required"] for one in prompt["arguments"])
    (message,) = client.request(
        "prompts/get", {"name": "continue", "arguments": {"source": "codex"}}
    )["result"]["messages"]
    assert message["role"] == "user"
    assert "resume" in message["content"]["text"] and "codex" in message["content"]["text"]
    assert client.request("prompts/get", {"name": "other"})["error"]["code"] == -32602


@pytest.mark.parametrize(
    "filler", ["plain words ", "京都の旅🚄", '"\\\n\x01'], ids=["ascii", "wide", "escaped"]
)
def test_every_result_fits_its_budget(connect, project, filler):
    def text(length):
        return f"kyoto {filler * length}"[:length]

    chats = [
        CodexChat(project, [{"user": text(9000), "assistant": text(9000)}] * 3) for _ in range(2)
    ]
    for _ in range(50):
        CodexChat(project, [{"user": text(400)}])
    client, note = connect("claude"), None
    for number in range(25):
        client.call("note_add", text=f"{number} {text(600)}", section=text(200))
        note = client.call("note_add", text=f"{number} {text(500)}", supersedes=note)["id"]
    record = client.call("record", action_type="test", summary=text(16000), outcome=text(16000))[
        "id"
    ]
    for tool, arguments in [
        ("note_add", {"text": text(16000), "supersedes": note, "sources": [f"{chats[0].id}#1-6"]}),
        ("note_search", {"query": "kyoto", "limit": 50}),
        ("chats", {"limit": 1000}),
        ("resume", {}),
        ("resume", {"chat": chats[1].id}),
        *(("read", {"id": id}) for id in (note, record, f"{chats[0].id}#1", f"{chats[0].id}#1-6")),
        ("context", {"thread": text(4000)}),
    ]:
        assert client.call(tool, **arguments)
        assert len(client.text.encode()) <= (8000 if tool == "context" else 16000), tool
    client.error("read", id=text(4000))
    assert len(client.text.encode()) <= 16000


# Framing and errors


def test_an_id_is_echoed_with_its_type(connect):
    client = connect(opened=False)
    for id in (0, "0", "", -1, 2**53, "旅"):
        client.send({"jsonrpc": "2.0", "id": id, "method": "ping"})
        assert json.dumps(client.reply()["id"]) == json.dumps(id)


def test_a_bad_line_gets_its_error_and_the_server_goes_on(connect):
    client = connect()
    for line, code, id in [
        ("{not json", -32700, None),
        (b'{"jsonrpc":"2.0","id":1,"method":"\xff"}', -32700, None),
        ('{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":NaN}}', -32700, None),
        ("[" * 200_000, -32700, None),
        *((line, -32600, None) for line in ("7", "null", '"ping"', "{}", "[]")),
        *((rpc("ping", id), -32600, None) for id in (None, True, 1.5, [1], {})),
        ({"jsonrpc": "1.0", "id": 1, "method": "ping"}, -32600, 1),
        ({"jsonrpc": "2.0", "id": 2, "method": 7}, -32600, 2),
        *(
            (rpc(method, 3), -32601, 3)
            for method in ("nothing", "resources/list", "logging/setLevel", "\udc80")
        ),
        (rpc("tools/call", 4), -32602, 4),
        (rpc("tools/call", 5, name="setup"), -32602, 5),
        (rpc("tools/call", 6, name="context", arguments=[]), -32602, 6),
        (rpc("tools/list", 7) | {"params": "all"}, -32602, 7),
    ]:
        client.send(line)
        reply = client.reply()
        assert reply["error"].pop("message")
        assert reply == {"jsonrpc": "2.0", "error": {"code": code}} | ({"id": id} if id else {}), (
            str(line)[:80]
        )
    assert is_silent(client)
    assert client.stderr == ""


def test_notifications_replies_and_blank_lines_get_no_answer(connect, state):
    client = connect()
    for line in [
        *("", " \t", "\r"),
        rpc("notifications/unheard-of"),
        rpc("tools/call", name="note_add", arguments={"text": "Use tabs"}),
        *(rpc("notifications/cancelled", requestId=id) for id in (99, None, [])),
        {"jsonrpc": "2.0", "id": 5, "result": {}},
        {"jsonrpc": "2.0", "id": None, "error": {"code": -32700, "message": "No."}},
        [rpc("notifications/initialized")],
    ]:
        client.send(line)
    assert is_silent(client)
    assert not state.exists()


def test_piped_lines_are_answered_whatever_their_ending(acm):
    lines = [
        json.dumps(rpc("ping", 1)),
        json.dumps(rpc("tools/call", 2, name="read", arguments={})),
    ]
    replies = map(json.loads, acm("mcp", stdin="\r\n".join(lines)).splitlines())
    assert [reply["id"] for reply in replies if "result" in reply] == [1, 2]


def test_a_batch_gets_one_array(connect):
    client = connect(protocol="2025-03-26")
    call = rpc("tools/call", "b", name="note_add", arguments={"text": "Use tabs"})
    client.send([rpc("ping", "a"), rpc("notifications/initialized"), call, 7, rpc("nothing", "c")])
    replies = {reply.get("id"): reply for reply in client.reply()}
    assert replies.keys() == {"a", "b", "c", None}
    assert tool_object(replies["b"]["result"])["id"].startswith("n_")
    assert (replies[None]["error"]["code"], replies["c"]["error"]["code"]) == (-32600, -32601)


def test_a_line_may_have_8_mb_and_no_more(connect):
    client, line = connect(), json.dumps(rpc("ping", "large"))
    client.send(line.ljust(8 << 20))
    assert client.reply()["id"] == "large"
    for excess in (1, 2, 3, 100_000):
        client.send(line.ljust((8 << 20) + excess))
        assert "8 MB" in client.reply()["error"]["message"]
        assert is_silent(client)


def test_half_an_emoji_is_never_sent(connect):
    client = connect()
    note = client.call("note_add", text="cut \ud83d here")["id"]
    assert client.call("read", id=note)["text"] == "cut \ufffd here"
    client.error("read", id="n_\udc80")
    assert b"\\ud" not in b"".join(client.lines)


def test_our_own_bug_is_an_internal_error(acm):
    client = Client(under(acm, "import sqlite3\nsqlite3.connect = lambda *_, **__: 1 / 0"))
    assert client.request("tools/call", {"name": "context"})["error"]["code"] == -32603
    assert "ZeroDivisionError" in client.stderr
    assert is_silent(client)


@pytest.mark.parametrize(
    "metadata", ['{"a":1e999}', '{"a":' + "[" * 800 + "]" * 800 + "}"], ids=["huge", "deep"]
)
def test_awkward_json_in_an_argument_is_refused_or_can_be_read_back(connect, metadata):
    client = connect()
    arguments = {"action_type": "test", "summary": "Ran", "outcome": "Passed", "metadata": "HERE"}
    client.send(
        json.dumps(rpc("tools/call", "a", name="record", arguments=arguments)).replace(
            '"HERE"', metadata
        )
    )
    made = client.finish("a", failed=None)
    assert (
        "metadata" in made["message"]
        if "error" in made
        else "Ran" in client.call("read", id=made["id"])["text"]
    )


ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 1e308, 10**30, [], [None], [[]], {}, {"": {}}),
    *(
        "",
        " ",
        ".",
        "\0",
        "~\0",
        "a\0b",
        "\ud83d",
        "%s{0}",
        "' OR 1 --",
        '"*',
        "#",
        "#0",
        "n_",
        "a" * 300,
        "旅" * 2000,
    ),
]


def mutated(message, dice):
    """A copy in which one part, at any depth, is gone or has become something odd."""

    def places(value):
        for key in (
            value
            if isinstance(value, dict)
            else range(len(value))
            if isinstance(value, list)
            else ()
        ):
            yield value, key
            yield from places(value[key])

    message = copy.deepcopy(message)
    holder, key = dice.choice(
        list(places(message if dice.random() < 0.5 else [message["params"]]))[1:]
    )
    if dice.random() < 0.15:
        del holder[key]
    else:
        holder[key] = dice.choice(ODD_VALUES)
    return message


@pytest.mark.parametrize("seed", range(2))
def test_mutated_messages_never_find_a_fault(connect, project, seed):
    client, dice, chat = (
        connect("codex"),
        random.Random(seed),
        CodexChat(project, [{"user": "Plan the trip"}]),
    )
    note = client.call("note_add", text="Use tabs in README.md")["id"]
    calls = {
        "context": {
            "hold": ["README.md"],
            "thread": "Trip",
            "done": False,
            "full": True,
            "repo_path": str(project),
        },
        "note_add": {
            "text": "Go",
            "tier": "long",
            "supersedes": "",
            "section": "A",
            "sources": [f"{chat.id}#1"],
        },
        "note_mark": {"id": note, "as": "useful", "reason": "It helped"},
        "note_search": {"query": "tabs", "limit": 3, "in": "chats"},
        "read": {"id": note},
        "chats": {"source": "codex", "limit": 2},
        "resume": {"source": "codex", "chat": chat.id, "about": "trip"},
        "record": {
            "action_type": "test",
            "summary": "a",
            "outcome": "b",
            "event_key": "k",
            "metadata": {"a": [1]},
        },
        "delegate_wait": {"seconds": 0},
        "job": {"id": "j_0", "action": "cancel"},
    }
    metas = [
        {},
        {"threadId": "a", "progressToken": 0, "x-codex-turn-metadata": {"workspaces": {}}},
        ENVELOPE,
    ]
    seeds = [
        rpc("tools/call", 1, name=name, arguments=calls[name], _meta=meta)
        for name in calls
        for meta in metas
    ]
    seeds += [
        rpc(
            "initialize",
            1,
            protocolVersion="2025-06-18",
            capabilities={},
            clientInfo={"name": "codex-mcp-client"},
        ),
        rpc("server/discover", 1, _meta=ENVELOPE),
        rpc("prompts/get", 1, name="continue", arguments={"about": "trip"}),
    ]
    for _ in range(400):
        line = json.dumps(mutated(dice.choice(seeds), dice))
        if dice.random() < 0.1:
            line = line[: dice.randrange(1, len(line))]
        elif "id" not in json.loads(line):
            continue
        client.send(line)
        reply = client.reply()
        assert reply["jsonrpc"] == "2.0" and ("result" in reply) != ("error" in reply), line
        assert reply.get("error", {}).get("code") != -32603, f"{line[:600]}\n{client.stderr}"
    assert is_silent(client)
    assert client.stderr == ""


# Which project


@pytest.mark.parametrize("era", ERAS)
def test_roots_name_the_project_of_a_server_started_at_home(connect, acm, home, tmp_path, era):
    other = make_repo(tmp_path / "a 100% 旅")
    note = connect(protocol=era, cwd=home, roots=[other]).call("note_add", text="Use tabs")["id"]
    assert [one["id"] for one in acm.using(cwd=other).json("notes")["notes"]] == [note]
    assert acm.json("notes") == {}


def test_a_stateless_server_changes_nothing_before_it_asks(connect, home, project, state):
    client = connect(protocol=STATELESS, cwd=home, roots=[project])
    result = client.reply(client.begin("note_add", text="Use tabs"))["result"]
    assert result["resultType"] == "input_required"
    assert [question["method"] for question in result["inputRequests"].values()] == ["roots/list"]
    assert not state.exists() and not client.requests


def test_repo_path_comes_before_roots_and_roots_before_the_working_folder(
    connect, acm, project, tmp_path
):
    rooted, named = make_repo(tmp_path / "rooted"), make_repo(tmp_path / "named")
    client = connect("claude", roots=[rooted])
    client.call("note_add", text="rooted")
    client.call("note_add", text="named", repo_path=named)
    client.answers["roots/list"] = {"roots": [{"uri": project.as_uri()}]}
    client.notify("notifications/roots/list_changed")
    client.call("note_add", text="trip")
    for folder in (rooted, named, project):
        assert [note["text"] for note in acm.using(cwd=folder).json("notes")["notes"]] == [
            folder.name
        ]


def test_codex_names_the_project_in_its_meta(connect, acm, home, project):
    client = connect("codex", cwd=home)
    client.cwd = project
    assert client.call("note_add", text="Use tabs")["id"] == acm.json("notes")["notes"][0]["id"]
    assert not client.requests


@pytest.mark.parametrize(
    "roots", [None, "all", [7], [{"uri": "untitled:a"}], [{"uri": "file://[a"}]], ids=str
)
def test_useless_or_unanswered_roots_leave_the_working_folder(connect, acm, roots):
    client = connect("claude")
    client.answers = {"roots/list": {"roots": roots}} if roots else {}
    assert client.call("note_add", text="Use tabs")["id"] == acm.json("notes")["notes"][0]["id"]
    assert [request["method"] for request in client.requests] == ["roots/list"]


@pytest.mark.parametrize("era", ERAS)
def test_the_home_and_root_folders_are_no_project_by_default(connect, home, era):
    for folder in (home, "/"):
        client = connect(protocol=era, cwd=folder)
        assert "repo_path" in client.error("context")["message"]
    assert client.call("note_add", text="Use tabs", repo_path=home)["id"]


def test_a_repo_path_that_does_not_exist_is_refused(connect, tmp_path):
    client = connect()
    for path in (tmp_path / "gone", "~/gone\0", "~\0/gone", "a" * 300):
        assert "repo_path" in client.error("note_add", text="Use tabs", repo_path=path)["message"]


# Long calls


@pytest.mark.parametrize("era", ERAS)
def test_a_wait_reports_progress_and_keeps_nothing_else_waiting(connect, gate, era):
    client = connect(protocol=era)
    client.meta = {"progressToken": 0}
    id = begin_waiting(client)
    assert client.tools() and client.call("note_add", text="Use tabs")
    until(lambda: len(progress(client)) > 1)
    gate.touch()
    assert client.finish(id)["jobs"][0]["state"] == "done"
    steps = [one["progress"] for one in progress(client)]
    assert steps == sorted(set(steps)) and {one["progressToken"] for one in progress(client)} == {0}
    client.close()
    assert json.loads(client.lines[-1])["id"] == id


def test_there_is_no_progress_without_a_token(connect, gate):
    client = connect()
    arguments = {
        "summary": "Book",
        "tasks": [{"to": "codex", "task": "Book the hotel"}],
        "seconds": 0.3,
    }
    result = client.request("tools/call", {"name": "delegate", "arguments": arguments})["result"]
    assert tool_object(result)["jobs"][0]["state"] in ("queued", "running")
    assert client.notifications == []


def test_a_cancelled_call_is_never_answered_and_its_job_is_still_delivered(connect, acm, gate):
    client = connect("claude")
    id = begin_waiting(client)
    client.cancel(id)
    assert is_silent(client)
    gate.touch()
    until(lambda: acm.json("status")["jobs"][0]["state"] == "done")
    assert client.call("context")["jobs"][0]["result"] == "The hotel is booked."
    client.close()
    with pytest.raises(EOFError):
        client.reply(id)


def test_a_cancelled_context_has_told_the_chat_nothing(connect, acm, home, project):
    acm("note", "Use tabs")
    client = connect("claude", cwd=home, roots=[project])
    answer = client.answers.pop("roots/list")
    id = client.begin("context")
    # The call waits for this, so the cancellation comes first.
    (question,) = until(lambda: client.requests)
    client.cancel(id)
    client.send({"jsonrpc": "2.0", "id": question["id"], "result": answer})
    client.close()
    with pytest.raises(EOFError):
        client.reply(id)
    assert connect("claude", client.chat).call("context")["notes"][0]["text"] == "Use tabs"


# Ending


@pytest.mark.parametrize("waiting", [False, True], ids=["idle", "waiting"])
@pytest.mark.parametrize("ending", ["end of input", "SIGTERM", "SIGINT", "SIGHUP"])
def test_the_server_ends_promptly_and_its_job_goes_on(connect, acm, gate, ending, waiting):
    client = connect("claude")
    if waiting:
        begin_waiting(client)
    if ending == "end of input":
        client.process.stdin.close()
    else:
        client.process.send_signal(getattr(signal, ending))
    assert client.process.wait(10) == 0
    assert client.stderr == ""
    if waiting:
        gate.touch()
        until(lambda: acm.json("status")["jobs"][0]["state"] == "done")


@pytest.mark.parametrize("waiting", [False, True], ids=["idle", "waiting"])
def test_the_server_ends_with_its_parent_though_its_input_stays_open(acm, gate, sandbox, waiting):
    command = ["sh", "-c", '"$@"; exit', "sh", *acm.argv("mcp")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=acm.cwd, env=acm.environment(), **pipes) as parent:
        arguments = {"summary": "Book", "tasks": [{"to": "codex", "task": "Book the hotel"}]}
        call = rpc(
            "tools/call", 1, name="delegate", arguments=arguments, _meta={"progressToken": 1}
        )
        parent.stdin.write(json.dumps(call if waiting else rpc("ping", 1)).encode() + b"\n")
        assert (b"progress" if waiting else b"result") in parent.stdout.readline()
        (server,) = [one.pid for one in sandbox.processes() if one.parent == parent.pid]
        parent.kill()
        until(lambda: not process(server), timeout=10)


# Arguments that a tool does not take


def test_an_ignored_argument_is_named(connect):
    client = connect("codex")
    work = {"action_type": "test", "summary": "Ran", "outcome": "Green"}
    assert "ignored" not in client.call("record", **work, repo_path=None)
    assert client.call("record", **work, project=None)["ignored"] == ["project"]
    assert client.call("note_search", query="x", all=True)["ignored"] == ["all"]
    assert client.error("note_add", content="Use tabs")["ignored"] == ["content"]
    tasks = [{"to": "codex", "prompt": "Pack"}] * 2
    assert client.error("delegate", summary="Pack", tasks=tasks)["ignored"] == ["tasks.prompt"]


def test_what_an_agent_adds_to_every_tool_is_not_named(connect):
    assert "ignored" not in connect("gemini").call("chats", wait_for_previous=True)


def test_ignored_arguments_take_nothing_from_the_end_of_a_full_result(connect, project):
    turns = [
        {"user": f"Rule {n}: never " + "fly " * 30, "assistant": f"No {n}."} for n in range(200)
    ]
    client = connect("claude")
    unknown = {f"{'x' * 50}{number}": 1 for number in range(500)}
    handoff = client.call("resume", chat=CodexChat(project, turns).id, **unknown)
    assert len(client.text.encode()) <= 16_000
    assert ("cut" in handoff, handoff["messages"][-1]["text"]) == (False, "No 199.")
    assert handoff["ignored"][0] == "x" * 50 + "0"
