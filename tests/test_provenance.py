"""A note shows the messages that it came from."""

import pytest

from support.chats import FORMS, ClaudeChat
from support.repos import make_repo

TURNS = [
    {"user": "Plan the trip", "assistant": "Where to?"},
    {"user": "Venice, and never by plane", "assistant": "By train, then."},
    {"user": "Remember that the hotel is cash only", "assistant": "I will save that."},
]


def sources(server, note):
    return [
        (one["id"], one["role"], one["text"])
        for one in server.call("read", id=note).get("sources", ())
    ]


@pytest.fixture
def chat(project):
    return ClaudeChat(project, TURNS)


@pytest.mark.parametrize("form", FORMS)
def test_without_sources_a_note_cites_what_was_just_said(project, connect, form):
    chat = FORMS[form](project, TURNS, "unfinished")
    FORMS[form](project, [{"user": "Another chat altogether"}], at=chat.clock + 60)
    server = connect(form.partition("-")[0], chat.id)
    note = server.call("note_add", text="The hotel takes only cash")["id"]
    chat.add([{"user": "Said afterwards"}])
    cited = sources(server, note)
    assert cited[-2:] == [
        (f"{chat.id}#5", "user", TURNS[2]["user"]),
        (f"{chat.id}#6", "assistant", TURNS[2]["assistant"]),
    ]
    assert "Another chat" not in str(cited)


def test_in_a_large_chat_too(project, connect):
    bulk = {"user": "Look", "actions": [{"run": "cat log", "output": "line\n" * 200_000}]}
    chat = ClaudeChat(project, [bulk, *TURNS], "unfinished")
    server = connect("claude", chat.id)
    cited = sources(server, server.call("note_add", text="The hotel takes only cash")["id"])
    assert ("user", TURNS[2]["user"]) in [one[1:] for one in cited]
    for id, _, text in cited:
        assert text in [message["text"] for message in server.call("read", id=id)["messages"]]


def test_given_sources_take_their_place(chat, connect):
    server = connect("claude", chat.id)
    note = server.call("note_add", text="No flights", sources=[f"{chat.id[:8]}#3-4", "#1"])["id"]
    assert sorted(sources(server, note)) == [
        (f"{chat.id}#1", "user", "Plan the trip"),
        (f"{chat.id}#3", "user", "Venice, and never by plane"),
        (f"{chat.id}#4", "assistant", "By train, then."),
    ]


def test_a_search_hit_can_be_cited_as_it_is(project, connect):
    ClaudeChat(
        project,
        [
            {
                "user": "Build it",
                "actions": [{"run": "make", "output": "no rule: voyage", "exit": 2}],
            }
        ],
    )
    server = connect("codex")
    (hit,) = server.call("note_search", query="voyage")["hits"]
    ((id, role, text),) = sources(
        server, server.call("note_add", text="Broken", sources=[hit["id"]])["id"]
    )
    assert id == hit["id"]
    assert role != "user"
    assert "no rule: voyage" in text


def test_sources_outlive_a_rewind_the_transcript_and_the_index(acm, project, state, chat, connect):
    server = connect("codex")
    note = server.call("note_add", text="No flights", sources=[f"{chat.id}#3"])["id"]
    expected = [(f"{chat.id}#3", "user", "Venice, and never by plane")]
    ClaudeChat(project, [TURNS[0], {"user": "Oslo, by plane"}], id=chat.id)
    acm("index")
    assert sources(server, note) == expected
    chat.path.unlink()
    for path in state.glob("chats.sqlite3*"):
        path.unlink()
    assert sources(server, note) == expected
    assert "never by plane" in acm("read", note)


def test_sources_travel_in_a_backup(acm, chat, connect, tmp_path):
    note = acm.json("note", "No flights", "--sources", f"{chat.id}#3")["id"]
    acm("backup", "--to", tmp_path / "backup")
    chat.path.unlink()
    acm("import", tmp_path / "backup", "--profile", "other")
    assert (
        sources(connect(flags=("--profile", "other")), note)[0][2] == "Venice, and never by plane"
    )


def test_sources_stay_out_of_the_shared_file(acm, project, chat):
    acm("share")
    acm("note", "No flights", "--tier", "long", "--sources", f"{chat.id}#3")
    shared = (project / ".context/CONTEXT.md").read_text()
    assert "No flights" in shared
    assert "Venice" not in shared


@pytest.mark.parametrize(
    "source", ["{own}#7", "{own}#0", "{own}#5-9", "{own}", "nochat#1", "{foreign}#1"]
)
def test_a_source_that_is_not_there_is_refused_and_nothing_is_saved(
    acm, chat, connect, tmp_path, source
):
    foreign = ClaudeChat(make_repo(tmp_path / "other"), TURNS)
    given = [f"{chat.id}#1", source.format(own=chat.id, foreign=foreign.id)]
    assert connect("codex").error("note_add", text="No flights", sources=given)["error"] in (
        "not_found",
        "bad_argument",
    )
    assert acm.json("notes") == {}


def test_a_person_at_the_shell_is_given_nobodys_words(acm, chat):
    assert "sources" not in acm.json("read", acm.json("note", "No flights")["id"])


def test_long_sources_do_not_push_the_note_out_of_the_reply(project, connect):
    chat = ClaudeChat(project, [{"user": "旅" * 5000, "assistant": "程" * 5000}] * 10)
    server = connect("codex")
    read = server.call(
        "read", id=server.call("note_add", text="No flights", sources=[f"{chat.id}#1-20"])["id"]
    )
    assert len(server.text.encode()) <= 16_000
    assert read["text"] == "No flights"
    assert read["sources"][0]["text"].startswith("旅旅")


def test_a_global_note_does_not_carry_a_restricted_chat_into_other_projects(
    acm, chat, connect, tmp_path
):
    acm("config", "agents", "claude")
    note = connect("claude", chat.id).call("note_add", text="Prefers trains", scope="global")["id"]
    read = connect("gemini", cwd=make_repo(tmp_path / "other")).call("read", id=note)
    assert read["text"] == "Prefers trains"
    assert "cash only" not in str(read)
