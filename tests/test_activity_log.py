"""`record`, `acm log` and `acm notes`."""

import re
import time
from datetime import datetime, timedelta, timezone

import pytest

from support import standin as do
from support.jobs import Boss, Gate
from support.repos import snapshot, write
from support.sharing import notes, other_project, remember
from support.store import sql

TYPES = [
    "setup",
    "code_change",
    "investigation",
    "review",
    "config_change",
    "test",
    "deploy",
    "blocked",
    "note",
]
TASK = {"action_type": "deploy", "summary": "Shipped the fares", "outcome": "The smoke test passed"}


def record(acm, summary, kind="test", *flags):
    return acm.json("record", kind, summary, "It passed", *flags)["id"]


def summaries(acm, *flags):
    return [entry["summary"] for entry in acm.json("log", *flags).get("entries", [])]


def test_every_type_is_recorded_and_counted(acm, connect):
    codex = connect("codex")
    ids = [codex.call("record", **TASK | {"action_type": kind})["id"] for kind in TYPES]
    log = acm.json("log")
    assert all(re.fullmatch(r"r_\w+", key) for key in ids)
    assert [(entry["id"], entry["type"], entry["by"]) for entry in log["entries"]] == [
        (key, kind, "codex") for key, kind in zip(ids, TYPES)
    ]
    assert log["counts"] == [
        {"project": "trip", "type": kind, "count": 1} for kind in sorted(TYPES)
    ]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"action_type": "party"}, "code_change"),
        ({"summary": " "}, "summary"),
        ({"outcome": None}, "outcome"),
        ({"summary": "x" * 16_001}, "16,000"),
        ({"metadata": [1]}, "metadata"),
        ({"metadata": {"log": "x" * 100_000}}, "limit"),
    ],
    ids=["type", "blank", "missing", "long", "list", "large"],
)
def test_a_bad_record_is_refused_with_its_cause(acm, connect, change, named):
    assert named in connect("codex").error("record", **TASK | change)["message"]
    assert summaries(acm) == []


@pytest.mark.parametrize("metadata", ["{broken", "[1]", '{"rate": NaN}', '{"rate": 1e999}'])
def test_metadata_that_is_no_json_object_is_a_usage_error(acm, metadata):
    assert (
        "metadata"
        in acm.run("record", "test", "Ran it", "It passed", "--metadata", metadata, code=2).stderr
    )


def test_a_record_is_read_whole_and_without_secrets(connect, state):
    codex, token = connect("codex"), "ghp_" + "a1B2" * 9
    metadata = {
        "files": ["é.py"],
        "tests": {"passed": 12, "flaky": None},
        "env": [{"password": "hunter2hunter2"}],
    }
    key = codex.call("record", **TASK | {"outcome": f"Pushed with {token}"}, metadata=metadata)[
        "id"
    ]
    found = codex.call("read", id=key)
    assert found["text"] == "Shipped the fares\nPushed with [redacted]"
    assert found["metadata"] == metadata | {"env": [{"password": "[redacted]"}]}
    assert [
        name
        for name, content in snapshot(state).items()
        if re.search(b"(?i)hunter2|(a1B2){3}", content)
    ] == []


def test_brackets_in_the_text_of_metadata_are_no_lists_or_objects(connect):
    codex = connect("codex")
    metadata = {"log": '[ok] "{done}" ' * 150}
    key = codex.call("record", **TASK, metadata=metadata)["id"]
    assert codex.call("read", id=key)["metadata"] == metadata


def test_an_argument_without_a_name_does_not_excuse_a_missing_one(connect):
    assert connect("codex").error("record", **{"": 1})["error"] == "bad_argument"


def test_half_an_emoji_in_metadata_is_stored(connect):
    codex = connect("codex")
    key = codex.call("record", **TASK, metadata={"cut \ud83d": "cut \ud83d"})["id"]
    assert codex.call("read", id=key)["metadata"] == {"cut \ufffd": "cut \ufffd"}


def test_an_event_key_makes_a_retry_harmless(acm, connect):
    codex, claude = connect("codex"), connect("claude")
    first = codex.call("record", **TASK, event_key="ship-1", metadata={"a": 1, "b": 2})["id"]
    assert (
        claude.call("record", **TASK, event_key="ship-1", metadata={"b": 2, "a": 1})["id"] == first
    )
    for change in (
        {"action_type": "test"},
        {"summary": "Other"},
        {"outcome": "Other"},
        {"metadata": {"a": 1}},
    ):
        refusal = codex.error(
            "record", **TASK | {"event_key": "ship-1", "metadata": {"a": 1, "b": 2}} | change
        )
        assert first in refusal["message"]
    assert summaries(acm) == ["Shipped the fares"]


def test_one_event_key_sent_by_many_at_once_makes_one_record(acm, connect):
    clients = [connect("codex") for _ in range(4)]
    calls = [client.begin("record", **TASK, event_key="ship-1") for client in clients]
    assert len({client.finish(call)["id"] for client, call in zip(clients, calls)}) == 1
    assert summaries(acm) == ["Shipped the fares"]


def test_an_event_key_belongs_to_its_project(acm):
    ids = {
        record(place, "Ran it", "test", "--event-key", "nightly")
        for place in (acm, other_project(acm))
    }
    assert len(ids) == 2


def test_a_record_joins_the_timeline_recent_and_search_of_its_project_alone(acm, connect):
    codex = connect("codex")
    codex.call("context", thread="Fares")
    key = codex.call("record", **TASK)["id"]
    assert [entry.get("id") for entry in codex.call("context")["timeline"]] == [key]
    assert [(one["id"], one["by"]) for one in connect("claude").call("context")["recent"]] == [
        (key, "codex")
    ]
    for flags in ((), ("--in", "records")):
        assert [
            (hit["id"], hit["kind"]) for hit in acm.json("search", "smoke", *flags)["hits"]
        ] == [(key, "record")]
    other = other_project(acm)
    assert key not in other("context") + other("search", "smoke") + other("log")
    other.run("read", key, code=1)


def test_work_outside_any_project_is_recorded_and_can_be_read(acm, connect, home):
    key = connect("codex", cwd=home).call("record", **TASK, metadata={"host": "laptop"})["id"]
    assert (summaries(acm), summaries(acm, "--all")) == ([], ["Shipped the fares"])
    assert [hit["id"] for hit in acm.json("search", "smoke", "--all")["hits"]] == [key]
    assert summaries(acm.using(cwd=home)) == ["Shipped the fares"]
    assert acm.using(cwd=home).json("read", key)["metadata"] == {"host": "laptop"}


def test_the_log_filters_by_project_type_and_agent(acm):
    record(acm, "A", "test", "--harness", "codex")
    record(acm, "B", "test", "--harness", "claude")
    record(acm, "C", "deploy", "--harness", "claude")
    record(other_project(acm), "D", "test", "--harness", "claude")
    assert summaries(acm) == ["A", "B", "C"]
    assert summaries(acm, "--type", "test") == ["A", "B"]
    assert summaries(acm, "--agent", "Claude") == ["B", "C"]
    assert summaries(acm, "--agent", "Claude Code") == ["B", "C"]
    assert summaries(acm, "--all", "--type", "test", "--agent", "claude") == ["B", "D"]
    limited = acm.json("log", "--all", "--limit", "1")
    assert [entry["summary"] for entry in limited["entries"]] == ["D"]
    counts = [tuple(count.values()) for count in limited["counts"]]
    assert counts == [("other", "test", 1), ("trip", "deploy", 1), ("trip", "test", 2)]
    assert re.search(r"trip +codex +test +r_\w+\n +Did +A\n", acm("log", "--all"))


def test_today_and_since_follow_the_local_clock(acm, state):
    now = datetime.now(timezone.utc)
    offset = 12 - now.hour or 1  # a zone other than UTC, where it is about noon
    local = acm.using(env={"TZ": f"HERE{-offset:+}"})
    midnight = now.astimezone(timezone(timedelta(hours=offset))).replace(hour=0, minute=0, second=0)
    for summary, minutes in {
        "old": -10 * 1440,
        "two days": -1441,
        "yesterday": -1,
        "early": 1,
        "late": 700,
    }.items():
        at = midnight.timestamp() + 60 * minutes
        sql(state, "UPDATE records SET at = ? WHERE id = ?", at, record(acm, summary))
    assert (
        summaries(local, "--today")
        == summaries(local, "--since", str(midnight.date()))
        == ["early", "late"]
    )
    assert summaries(local, "--since", "yesterday") == ["yesterday", "early", "late"]
    assert summaries(local, "--since", "3d") == ["two days", "yesterday", "early", "late"]
    assert summaries(local, "--since", "6h") == ["late"]


@pytest.mark.parametrize("since", ["soon", "2026-13-45", "01/02/2026"])
def test_a_time_that_is_not_understood_is_refused(acm, since):
    assert since in acm.run("log", "--since", since, code=2).stderr


def test_the_log_has_finished_jobs_and_no_running_one(acm, standin):
    gate, boss = Gate(), Boss(acm)
    standin("codex", gate.step, do.say("Done."))
    job = boss.start("codex")
    assert summaries(acm) == []
    gate.open()
    boss.ended(job)
    (entry,) = acm.json("log", "--since", "1h", "--agent", "codex", "--type", "job")["entries"]
    assert (entry["id"], entry["summary"], entry["outcome"]) == (job["id"], "Plan the trip", "done")


def test_the_log_shows_people_how_a_task_ended(acm):
    acm("record", "deploy", "Shipped the fares", "The smoke test \x1b[31mfailed")
    assert "The smoke test failed" in acm("log")


def test_notes_are_listed_by_section(acm):
    for section, text in (
        ("Style", "Use tabs"),
        ("Facts", "The port is 80"),
        ("Style", "Name things well"),
    ):
        remember(acm, text, "--section", section)
    lines = [line.strip() for line in acm("notes").splitlines() if "n_" not in line]
    assert lines == ["Facts", "• The port is 80", "", "Style", "• Use tabs", "• Name things well"]


def test_notes_stale_lists_only_those_whose_files_changed(acm, project):
    stale = remember(acm, "README.md has the title")
    remember(acm, "Use tabs")
    assert notes(acm, "--stale") == {}
    write(project / "README.md", "# Tour\n")
    assert {key: note["stale"] for key, note in notes(acm, "--stale").items()} == {
        stale: ["README.md"]
    }


def test_notes_history_gives_the_dates_when_each_version_held(acm, state):
    old = remember(acm, "The port is 80")
    sql(state, "UPDATE notes SET at = ?", datetime(2026, 3, 1, tzinfo=timezone.utc).timestamp())
    new = remember(acm, "The port is 8080", "--supersedes", old)
    sql(state, "UPDATE endings SET at = ?", datetime(2026, 4, 1, tzinfo=timezone.utc).timestamp())
    short = acm.json("note", "The build is red")["id"]
    sql(state, "UPDATE notes SET expires = ? WHERE id = ?", time.time() - 1, short)
    states = {key: note.get("state") for key, note in notes(acm, "--history").items()}
    assert states == {old: "replaced", new: None, short: "expired"}
    assert list(notes(acm)) == [new]
    assert re.search(
        rf"The port is 80\n +{old}.*2026-03-01 to 2026-04-01", acm("notes", "--history")
    )


def test_reading_a_record_with_the_largest_metadata_stays_in_budget_and_ends(connect):
    client = connect("codex")
    name = client.call("record", **TASK, metadata={"a": "😀" * 4050})["id"]
    pages = []
    while name and len(pages) < 5:
        name = client.call("read", id=name).get("next")
        pages.append(client.text)
    assert not name
    assert max(len(page.encode()) for page in pages) <= 16_000
    assert TASK["outcome"] in "".join(pages) and "😀" in "".join(pages)
