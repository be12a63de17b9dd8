"""Every id may be given by its start."""

import pytest

from support import standin as do
from support.jobs import Boss
from support.repos import write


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


@pytest.fixture
def twins(project):
    """Return the ids of two notes, which differ only in their last digit."""
    ids = ["n_3fa800000001", "n_3fa800000002"]
    entry = "<!-- ctx: 2026-01-01T00:00:00Z | agent: codex | id: {0} -->\nFact {0}\n"
    write(project / ".context/CONTEXT.md", "\n".join(map(entry.format, ids)))
    return ids


def test_a_start_that_several_share_names_them_and_changes_nothing(acm, twins):
    said = acm.run("mark", "n_3fa8", "retracted", code=1).stderr
    assert all(one in said for one in twins)
    assert len(acm.json("notes")["notes"]) == len(twins)


@pytest.mark.parametrize("given", ["n_", "n_3", "n_3fa", "n_3fa%", "n_3fa*"])
def test_neither_three_digits_nor_a_pattern_is_a_start(acm, twins, given):
    assert "no note" in acm.run("mark", given, "retracted", code=1).stderr


@pytest.mark.parametrize(
    ("line", "form"),
    [
        ("mark n_3fa pinned", "n_3fa8"),
        ("mark 3fa800000001 pinned", "n_3fa8"),
        ("watch j_3", "j_3fa8"),
    ],
)
def test_an_id_of_the_wrong_form_is_answered_with_the_right_one(acm, twins, line, form):
    assert f"four digits, as in {form}." in acm.run(*line.split(), code=1).stderr
    assert "digits" not in acm.run("read", f"{form}99", code=1).stderr


def test_a_job_without_an_action_is_told_of_its_lacking_prefix(acm):
    assert "as in j_4cb9" in acm.run("job", "4cb9", code=2).stderr


def test_another_projects_id_is_not_found(acm, tmp_path):
    note = acm.json("note", "The ferry leaves at nine", "--repo", tmp_path)["id"]
    assert "no note" in acm.run("read", start_of(note), code=1).stderr


def test_any_projects_note_or_job_is_read_from_the_home_folder(acm, standin, home):
    standin("codex", do.say("Counted the cabins."))
    job = Boss(acm).run("codex")["id"]
    note = acm.json("note", "The ferry leaves at nine")["id"]
    assert "leaves at nine" in acm.using(cwd=home)("read", start_of(note))
    assert "Counted the cabins." in acm.using(cwd=home)("read", start_of(job))
