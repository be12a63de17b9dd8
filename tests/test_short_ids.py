"""Every id may be given by its start."""

import pytest

from support import standin as do
from support.jobs import Boss


def start_of(whole):
    return whole[:9]


def test_a_note(acm):
    old = acm.json("note", "The ferry leaves at nine")["id"]
    assert acm.json("mark", start_of(old), "useful") == {"id": old}
    new = acm.json("note", "It leaves at ten", "--supersedes", f"{start_of(old)},{old}")["id"]
    assert [one["id"] for one in acm.json("read", start_of(new))["history"]] == [old, new]
    assert acm.json("forget", start_of(new), "--yes")["forgotten"] == new
    assert "at ten" not in acm("notes", "--history")


def test_a_record_and_a_thread(acm, connect):
    record = acm.json("record", "test", "Ran the suite", "It passed")["id"]
    thread = connect("codex").call("context", thread="Hotels")["thread"]["id"]
    assert connect("claude").call("context", thread=start_of(thread))["thread"]["id"] == thread
    for whole in (record, thread):
        assert acm.json("read", start_of(whole))["id"] == whole
        assert acm.json("forget", start_of(whole), "--yes")["forgotten"] == whole
        acm("read", whole, code=1)


def test_a_job(acm, standin, project):
    standin("codex", do.edit("plan.md"))
    job = Boss(acm).run("codex", worktree=True)["id"]
    assert acm.json("read", start_of(job))["id"] == job
    assert "edited plan.md" in acm("watch", start_of(job))
    acm("job", start_of(job), "merge")
    assert (project / "plan.md").exists()
    assert acm.json("forget", start_of(job), "--yes")["forgotten"] == job
    acm("read", job, code=1)


def test_a_start_that_several_share_names_them_and_changes_nothing(connect, acm):
    client = connect("codex")
    more_than_there_are_digits = 17
    ids = [
        client.call("note_add", text=f"Fact {n}")["id"] for n in range(more_than_there_are_digits)
    ]
    shared = max((one[:3] for one in ids), key=[one[:3] for one in ids].count)
    said = acm.run("forget", shared, "--yes", code=1).stderr
    assert all(one in said for one in ids if one.startswith(shared))
    assert len(acm.json("notes")["notes"]) == len(ids)


@pytest.mark.parametrize("given", ["n_", "n_%", "n_*"])
def test_neither_a_kind_alone_nor_a_pattern_is_a_start(acm, given):
    acm("note", "The ferry leaves at nine")
    assert "no note" in acm.run("forget", given, "--yes", code=1).stderr


def test_another_projects_id_is_not_found(acm, tmp_path):
    note = acm.json("note", "The ferry leaves at nine", "--repo", tmp_path)["id"]
    assert "no note" in acm.run("read", start_of(note), code=1).stderr
