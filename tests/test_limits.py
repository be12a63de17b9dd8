"""Each limit is refused by name, however far over it the input is, within a cap on memory."""

import json
import resource

import pytest

from support import standin as do

CAP = 150 << 20
TASK = {"to": "codex", "task": "Book the hotel"}
RECORD = {"action_type": "test", "summary": "Ran", "outcome": "Passed"}


def cap(pid=0):
    resource.prlimit(pid, resource.RLIMIT_DATA, (CAP, CAP))


@pytest.fixture
def client(connect):
    client = connect("claude")
    cap(client.process.pid)
    return client


@pytest.mark.parametrize(
    ("tool", "limit", "arguments"),
    [
        pytest.param("note_add", 16_000, lambda text: {"text": text}, id="note"),
        pytest.param("note_add", 200, lambda text: {"text": "a", "section": text}, id="section"),
        pytest.param("note_search", 16_000, lambda text: {"query": text}, id="query"),
        pytest.param("context", 4_096, lambda text: {"thread": text}, id="thread"),
        pytest.param("context", 4_096, lambda text: {"hold": [text]}, id="path"),
        pytest.param("record", 16_000, lambda text: RECORD | {"outcome": text}, id="outcome"),
        pytest.param(
            "delegate",
            200_000,
            lambda text: {"summary": "a", "tasks": [TASK | {"task": text}]},
            id="task",
        ),
        pytest.param(
            "delegate",
            200_000,
            lambda text: {"summary": "a", "tasks": [TASK | {"context": text}]},
            id="context",
        ),
    ],
)
def test_text_is_taken_up_to_its_limit_in_characters(client, standin, tool, limit, arguments):
    codex = standin("codex", do.say("Done."))
    for length in (limit + 1, 7_000_000):
        assert f"{limit:,} characters" in client.error(tool, **arguments("a" * length))["message"]
    assert client.call("context").keys() <= {"working"} and not codex.runs
    client.call(tool, **arguments("é" * limit))
    assert len(codex.runs) == (tool == "delegate")


def test_lists_and_objects_have_limits_too(client):
    paths = [f"{number}.py" for number in range(201)]
    assert "200 items" in client.error("context", hold=paths)["message"]
    assert "200 items" in client.error("note_add", text="a", sources=["a#1"] * 500_000)["message"]
    assert "32 items" in client.error("delegate", summary="a", tasks=[TASK] * 33)["message"]
    assert (
        "4,096 characters"
        in client.error("record", **RECORD, metadata={"a": "b" * 5000})["message"]
    )
    assert "4,096 characters" in client.error("context", repo_path="a/" * 1_000_000)["message"]
    assert client.call("context", hold=paths[:200])["held"]


def test_a_search_gives_8_hits_unless_asked_and_at_most_50(client):
    for number in range(55):
        client.call("note_add", text=f"Hotel {number}")
    counts = [
        len(client.call("note_search", query="hotel", limit=limit)["hits"])
        for limit in (None, 1, 50, 1000)
    ]
    assert counts == [8, 1, 50, 50]


def test_a_line_larger_than_the_memory_is_refused_once_and_the_server_goes_on(client):
    for _ in range(2 * CAP >> 20):
        client.process.stdin.write(b"a" * (1 << 20))
    client.send("")
    refusal = client.reply()
    assert "8 MB" in refusal["error"]["message"] and "id" not in refusal
    assert client.call("note_add", text="Use tabs")["id"]
    assert sum(b'"error"' in line for line in client.lines) == 1


@pytest.mark.parametrize(("command", "limit"), [("note", "16,000"), ("delegate codex", "200,000")])
def test_endless_input_to_a_command_is_refused(acm, command, limit):
    with open("/dev/zero", "rb") as endless:
        started = acm.start(*command.split(), "-", "--json", stdin=endless, preexec_fn=cap)
        printed, _ = started.communicate(timeout=30)
    assert started.returncode == 1 and limit in json.loads(printed)["message"]


def test_a_command_counts_characters_and_never_cuts_a_note_short(acm):
    longest = "🚄" * 16_000
    for text in (f"{longest}a", f"{longest}\nand more", f"\ufeff{longest}\nand more"):
        assert "16,000" in acm.run("note", "-", stdin=text, code=1).stderr
    assert "16,000" in acm.run("note", "a" * 16_001, code=1).stderr
    acm("note", "-", stdin=f"{longest}\n")
    assert [note["text"] for note in acm.json("notes")["notes"]] == [longest]


def test_a_note_may_mention_a_file_larger_than_the_memory(client, project):
    with (project / "dump.bin").open("wb") as dump:
        dump.truncate(CAP + (20 << 20))
        note = client.call("note_add", text="The data is in dump.bin")["id"]
        dump.write(b"changed")
    assert client.call("read", id=note)["stale"] == ["dump.bin"]
