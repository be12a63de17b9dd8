"""Erasing reaches every quotation, or names where it remains."""

import time

import pytest

from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.erasing import play, told_at_start
from support.faults import holding, under
from support.jobs import Boss, runs_acm
from support.repos import commit, git, make_repo

DAY = 86400
CODE = "The door code is walnut-heron"
FAST_CLOCK = "import time\nnow = time.time\ntime.time = lambda: now() + 10800\n"


@pytest.fixture
def remember(project, connect):
    """Have a chat in which the user said some words save a note.

    Return its server and the note's id.
    """

    def remember(words, text, folder=project, **options):
        chat = CodexChat(folder, [{"user": words, "assistant": "Saving that."}], **options)
        server = connect("codex", chat.id, cwd=folder)
        note = server.call("note_add", text=text, tier="long")["id"]
        server.call("context", thread=server.call("read", id=note)["thread"])  # which lists it
        return server, note

    return remember


@pytest.mark.parametrize(
    "correction", ["Staging listens on port 5582.", "Staging's port is 5582, no longer 4471."]
)
def test_a_corrected_fact_is_not_told_as_a_threads_name(acm, remember, correction):
    server, note = remember(
        "remember that the staging port is 4471", "Staging listens on port 4471."
    )
    server.call("note_add", text=correction, supersedes=note)
    assert "is 4471" not in told_at_start(acm) + acm("context") + str(
        server.call("context", full=True)
    )


def test_a_correction_leaves_a_name_that_does_not_repeat_it(acm, remember):
    server, note = remember("Build the ferry service", "Staging listens on port 4471.")
    server.call("note_add", text="Staging listens on port 5582.", supersedes=note)
    assert "Build the ferry service" in told_at_start(acm)


def test_a_forgotten_note_takes_its_words_out_of_another_notes_sources(acm, state, remember):
    server, note = remember("The locker word is pelican, and we use tabs", "Locker word: pelican.")
    other = server.call("note_add", text="Indent with tabs.")["id"]
    assert f"the chat {server.chat}" in acm.json("forget", note, "--yes")["still_in"]
    assert holding(state, "pelican") == []
    assert [source["text"] for source in server.call("read", id=other)["sources"]] == [
        "Saving that."
    ]


def test_an_earlier_version_and_a_record_that_repeat_it_are_named(acm):
    old = acm.json("note", "The locker word is pelican")["id"]
    record = acm.json("record", "note", "Set the locker word", "It is pelican")["id"]
    acm("note", "The ferry has no locker")
    new = acm.json("note", "The locker word is still pelican", "--supersedes", old)["id"]
    assert acm.json("forget", new, "--yes")["still_in"] == [
        f"the note {old}",
        f"the record {record}",
    ]


def named_on_forgetting(acm, text=CODE):
    return acm.json("forget", acm.json("note", text)["id"], "--yes")["still_in"]


@pytest.mark.parametrize("field", ["context", "done_when"])
def test_a_job_that_was_told_it_is_named(acm, standin, field):
    standin("codex", do.say("Done."))
    job = Boss(acm).run("codex", **{field: CODE})
    assert named_on_forgetting(acm) == [f"the job {job['id']}"]


@pytest.mark.parametrize("mark", ["retracted", "unhelpful"])
def test_a_note_with_it_in_the_reason_for_a_mark_is_named(acm, mark):
    other = acm.json("note", "Ring the bell")["id"]
    acm("mark", other, mark, "--reason", CODE)
    assert named_on_forgetting(acm) == [f"the note {other}"]


def test_a_chat_that_is_not_yet_indexed_is_named(acm, project):
    chat = ClaudeChat(project, [{"user": CODE}])
    ClaudeChat(project, [{"user": "The door is red"}])
    assert named_on_forgetting(acm) == [f"the chat {chat.id}"]


def test_a_chat_with_it_in_a_commands_output_is_named_and_so_is_its_backup(acm, project):
    printing = {"run": "./show", "output": "door code: walnut-heron", "exit": 0}
    chat = ClaudeChat(project, [{"user": "Look", "actions": [printing]}])
    acm("index")
    backup = acm.json("backup")["path"]
    assert named_on_forgetting(acm) == [backup, f"the chat {chat.id}"]


def test_another_worktrees_shared_file_is_named(acm, project, tmp_path):
    note = acm.json("note", CODE, "--tier", "long")["id"]
    acm("share")
    commit(project, {})
    git(project, "worktree", "add", "--quiet", tmp_path / "side")
    named = acm.json("forget", note, "--yes")["still_in"]
    assert set(named) == {
        str(tree / ".context/CONTEXT.md") for tree in (project, tmp_path / "side")
    }


def test_a_jobs_copies_of_an_uncommitted_shared_file_are_named(acm, standin, state):
    note = acm.json("note", CODE, "--tier", "long")["id"]
    acm("share")
    standin("codex", do.run("echo >> .context/CONTEXT.md"))
    (job,) = acm.json("delegate", "codex", "Work", "--worktree")["jobs"]
    acm("job", job["id"], "reply", "Again")
    named = acm.json("forget", note, "--yes")["still_in"]
    copies = {str(path) for path in (state / "worktrees").rglob("CONTEXT.md")}
    assert len(copies) == 3
    assert copies <= set(named)


def test_a_forgotten_job_names_the_note_that_its_worker_wrote(acm, standin):
    standin("codex", runs_acm(acm, "note", "It is walnut-heron"))
    job = Boss(acm).run("codex", task="Find the door code")
    (note,) = acm.json("notes")["notes"]
    assert acm.json("forget", job["id"], "--yes")["still_in"] == [f"the note {note['id']}"]


def test_a_thread_can_be_forgotten_and_its_notes_stay(acm, state, connect):
    server = connect("claude")
    thread = server.call("context", thread="The pelican merger")["thread"]["id"]
    server.call("note_add", text="Use tabs")
    acm("forget", thread, "--yes")
    assert holding(state, "pelican") == []
    assert "Use tabs" in acm("notes")


@pytest.mark.parametrize("setting", ["exclude", "keep_days"])
def test_a_setting_reaches_citations_and_names_and_a_restore_does_not_undo_it(
    acm, project, state, remember, setting
):
    remember("The merger is called pelican.", "Prices are cents", at=time.time() - 40 * DAY)
    acm("index")
    backup = acm.json("backup")["path"]
    assert acm.json("config", setting, project if setting == "exclude" else 7)["still_in"] == [
        backup
    ]
    acm("restore", backup)
    assert [path for path in holding(state, "pelican") if not path.startswith("backups/")] == []
    assert "Prices are cents" in acm("notes")


def test_an_excluded_repositorys_worktree_stays_excluded_once_it_is_removed(acm, project, tmp_path):
    acm("config", "exclude", project)
    git(project, "worktree", "add", "--quiet", tmp_path / "side")
    ClaudeChat(tmp_path / "side", [{"user": "the ocelot terms"}])
    told_at_start(acm.using(cwd=tmp_path / "side"))
    git(project, "worktree", "remove", tmp_path / "side")
    assert "hits" not in acm.json("search", "ocelot", "--all")


def test_an_exclusion_reaches_chats_from_before_the_folder_was_renamed(
    acm, project, state, tmp_path
):
    ClaudeChat(project, [{"user": "the ocelot terms"}])
    acm("index")
    renamed = acm.using(cwd=project.rename(tmp_path / "renamed"))
    renamed("config", "exclude", ".")
    assert "hits" not in renamed.json("search", "ocelot")
    assert holding(state, "ocelot") == []


def test_an_exclusion_reaches_a_chat_that_was_started_above_the_folder_and_edited_it(
    acm, project, state
):
    ClaudeChat(
        project.parent, [{"user": "the ocelot terms", "actions": [{"edit": str(project / "a.py")}]}]
    )
    ClaudeChat(project.parent, [{"user": "the heron terms"}])
    acm("index", "--all")
    acm("config", "exclude", project)
    assert [hit["text"] for hit in acm.json("search", "terms", "--all")["hits"]] == [
        "the heron terms"
    ]
    assert holding(state, "ocelot") == []


def test_an_excluded_worktrees_chats_stay_so_when_another_repository_takes_its_path(
    acm, project, tmp_path
):
    side = tmp_path / "side"
    git(project, "worktree", "add", "--quiet", side)
    acm("config", "exclude", project)
    ClaudeChat(side, [{"user": "the ocelot terms"}])
    git(project, "worktree", "remove", side)
    git(make_repo(tmp_path / "other"), "worktree", "add", "--quiet", side)
    ClaudeChat(side, [{"user": "the heron terms"}], at=time.time())
    assert [hit["text"] for hit in acm.json("search", "terms", "--all")["hits"]] == [
        "the heron terms"
    ]


def test_a_note_that_repeats_only_the_code_is_named(acm):
    other = acm.json("note", "Sam has 48151623")["id"]
    text = "For the storage room at the north office, staff use the PIN 48151623"
    note = acm.json("note", text)["id"]
    assert acm.json("forget", note, "--yes")["still_in"] == [f"the note {other}"]


@pytest.mark.parametrize("value", ["{0},{0}", "{0}*"], ids=["comma", "wildcard"])
def test_an_exclusion_that_matches_nothing_is_reported(acm, project, value):
    assert "there is no folder" in acm.run("config", "exclude", value.format(project)).stderr


def test_a_project_forgotten_on_a_fast_clock_keeps_what_is_written_afterwards(acm, tmp_path):
    under(acm, FAST_CLOCK)("forget", "project", "--yes")
    acm("note", "Written afterwards")
    other = acm.using(cwd=make_repo(tmp_path / "other"))
    other("forget", other.json("note", "Unrelated")["id"], "--yes")
    acm("restore", acm.json("backup")["path"])
    assert "Written afterwards" in acm("notes")


def test_a_project_forgotten_on_a_slow_clock_is_gone_all_the_same(acm, state):
    acm("note", "The pelican deal")
    under(acm, FAST_CLOCK.replace("+", "-"))("forget", "project", "--yes")
    assert holding(state, "pelican") == []


@pytest.mark.parametrize("seed", range(3))
def test_random_erasures_leave_the_words_nowhere_but_in_named_files(
    acm, connect, state, tmp_path, seed
):
    play(acm, connect, state, tmp_path, seed)


def test_a_short_task_is_not_taken_for_quoted_in_one_that_is_only_alike(acm, standin):
    standin("claude")
    tasks = ["Fix the failing refund test", "Fix the failing login test"]
    refund, _ = (acm.json("delegate", "claude", task)["jobs"][0]["id"] for task in tasks)
    note = acm.json("note", "Claude was asked to fix the failing refund test")["id"]
    assert acm.json("forget", refund, "--yes")["still_in"] == [f"the note {note}"]
