"""Many processes on one store: nothing is lost, nobody sees a lock, each race has one winner."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.store import sql


@pytest.fixture
def crowd(connect):
    return lambda count: [connect("codex") for _ in range(count)]


def at_once(clients, work):
    """What work(number, client) gives for each client, all released together."""
    gate = threading.Barrier(len(clients))

    def released(number, client):
        gate.wait()
        return work(number, client)

    with ThreadPoolExecutor(len(clients)) as pool:
        return list(pool.map(released, range(len(clients)), clients))


def test_sixteen_processes_on_an_empty_state_folder_each_add_fifty_notes(crowd, acm, state):
    def add(number, client):
        texts = [f"Writer {number} says {turn}" for turn in range(50)]
        return {client.call("note_add", text=text)["id"]: text for text in texts}

    clients = crowd(16)
    assert not state.exists()
    added = {id: text for notes in at_once(clients, add) for id, text in notes.items()}
    assert len(added) == 800
    assert {note["id"]: note["text"] for note in acm.json("notes")["notes"]} == added
    assert [client.stderr for client in clients] == [""] * 16
    assert sql(state, "PRAGMA integrity_check") == [("ok",)]
    assert sql(state, "PRAGMA journal_mode") == [("wal",)]


def test_commands_that_race_to_make_the_store_all_succeed(acm):
    added = at_once([acm] * 8, lambda number, acm: acm.json("note", f"Writer {number}")["id"])
    assert sorted(note["id"] for note in acm.json("notes")["notes"]) == sorted(added)


def test_one_server_takes_many_calls_at_once(connect, acm):
    client = connect("claude")
    calls = [client.begin("note_add", text=f"Finding {number}") for number in range(40)]
    added = [client.finish(id)["id"] for id in calls]
    assert sorted(note["id"] for note in acm.json("notes")["notes"]) == sorted(added)
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in client.lines)
    assert "open_threads" not in client.call("context")


def test_of_racing_corrections_one_wins_and_the_others_are_told_which(crowd, acm):
    clients = crowd(6)
    note = clients[0].call("note_add", text="The port is 80")["id"]
    for turn in range(10):
        results = at_once(
            clients,
            lambda number, client, old=note, turn=turn: client.attempt(
                "note_add", text=f"The port is {turn}0{number}", supersedes=old
            ),
        )
        (note,) = [result["id"] for result in results if "id" in result]
        assert all(note in result["message"] for result in results if "error" in result)
    assert [one["id"] for one in acm.json("notes")["notes"]] == [note]
    assert len(acm.json("read", note)["history"]) == 11


def test_racing_retries_add_one_note(connect):
    clients = [connect("codex", "one-chat") for _ in range(6)]
    assert (
        len(set(at_once(clients, lambda _, client: client.call("note_add", text="Use tabs")["id"])))
        == 1
    )


def test_of_racing_holds_one_wins_all_of_its_paths_and_the_others_none(crowd):
    clients = crowd(6)
    for _ in range(10):
        results = at_once(
            clients,
            lambda number, client: client.call("context", hold=[f"own{number}.py", "shared.py"]),
        )
        (winner,) = [number for number, result in enumerate(results) if "busy" not in result]
        chat = clients[winner].chat
        assert {busy["chat"] for result in results for busy in result.get("busy", ())} == {chat}
        held = clients[0].call("context", full=True)["held"]
        assert [(one["path"], one["chat"]) for one in held] == [
            (f"own{winner}.py", chat),
            ("shared.py", chat),
        ]
        clients[winner].call("context", hold=[])


def test_a_reader_misses_no_note_that_is_added_while_it_reads(crowd):
    reader, writer = crowd(2)
    reader.call("context")
    seen = set()
    for turn in range(20):
        calls = [writer.begin("note_add", text=f"Finding {turn} {number}") for number in range(3)]
        seen |= {note["id"] for note in reader.call("context").get("notes", ())}
        added = {writer.finish(id)["id"] for id in calls}
        seen |= {note["id"] for note in reader.call("context").get("notes", ())}
        assert added <= seen


def test_racing_to_name_a_thread_makes_one(crowd):
    assert (
        len(
            set(
                at_once(
                    crowd(6),
                    lambda _, client: client.call("context", thread="Hotels")["thread"]["id"],
                )
            )
        )
        == 1
    )
