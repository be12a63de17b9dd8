"""`acm forget`, and the settings that limit what is copied and who may see it."""

import json
import time

import pytest

from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.faults import assert_sound, holding, killed_at_statement, query, under
from support.repos import commit, git, make_repo, write

WORD = "quokka"  # short, and its own stem: a search index would hold it as it is
TEXT = f"The {WORD} deal closes in spring"
DAY = 86400


@pytest.fixture
def server(connect):
    """It keeps the stores open, and so their logs in being."""
    server = connect("gemini")
    server.call("note_add", text="The ferry leaves at nine", tier="long")
    server.call("note_search", query="ferry")
    return server


@pytest.fixture
def chat(project):
    return ClaudeChat(project, [{"user": TEXT, "assistant": f"The {WORD}, noted."}], "limit")


def hits(acm, *flags):
    return [hit["text"] for hit in acm.json("search", WORD, *flags).get("hits", ())]


def forget(acm, target):
    return acm.json("forget", target, "--yes")


def assert_gone(acm, state):
    assert hits(acm) == []
    assert [path for path in holding(state, WORD) if not path.startswith("backups/")] == []
    assert_sound(state)


def test_a_note_is_erased_from_the_store_its_log_and_job_files(acm, state, server, standin):
    worker = standin("codex")
    note = server.call("note_add", text=TEXT, section=WORD, tier="long")["id"]
    server.call("note_mark", id=note, as_="useful", reason=f"{WORD} indeed")
    server.call("delegate", summary="Work", tasks=[{"to": "codex", "task": "Work"}])
    assert TEXT in worker.runs[0].stdin
    assert "memory.sqlite3-wal" in holding(state, WORD)
    forget(acm, note)
    assert_gone(acm, state)
    assert server.error("read", id=note)["error"] == "not_found"
    assert [one["text"] for one in server.call("context", full=True)["notes"]] == [
        "The ferry leaves at nine"
    ]


def test_a_note_is_erased_from_a_tidying_job_that_was_shown_it(acm, project, state, standin):
    worker = standin("codex")
    note = acm.json("note", f"README.md tells of the {WORD} deal")["id"]
    write(project / "README.md", "changed")
    acm("tidy", "--with", "codex")
    assert WORD in worker.runs[0].stdin
    forget(acm, note)
    assert_gone(acm, state)


def test_forgetting_a_correction_does_not_revive_what_it_replaced(acm, server, state):
    old = server.call("note_add", text="The deal closes in winter")["id"]
    forget(acm, server.call("note_add", text=TEXT, supersedes=old)["id"])
    assert_gone(acm, state)
    assert server.call("note_search", query="winter") == {}
    assert server.call("read", id=old)["text"] == "The deal closes in winter"


def test_a_chat_is_erased_with_what_quotes_it_and_is_not_indexed_again(
    acm, state, server, connect, chat
):
    note = connect("claude", chat.id).call("note_add", text="A deal is near")["id"]
    server.call("resume", chat=chat.id)
    assert len(hits(acm)) == 2
    before = chat.path.read_bytes()
    forget(acm, chat.id[:8])
    assert chat.path.read_bytes() == before
    chat.add([{"user": f"More on the {WORD}"}], "limit")
    acm("index", "--all")
    assert_gone(acm, state)
    assert server.call("read", id=note)["text"] == "A deal is near"
    assert "chats" not in server.call("chats")
    assert "stopped" not in server.call("context", full=True)
    assert server.error("resume", chat=chat.id)["error"] == "not_found"
    for path in state.glob("chats.sqlite3*"):
        path.unlink()
    assert_gone(acm, state)


def test_a_chat_is_erased_from_a_tidying_job_that_was_shown_it(acm, state, standin, chat):
    worker = standin("codex")
    acm("tidy", "--with", "codex")
    assert WORD in worker.runs[0].stdin
    forget(acm, chat.id)
    assert_gone(acm, state)


def test_a_forgotten_chat_drops_out_of_its_chain(acm, project, connect, chat):
    later = CodexChat(project, [{"user": f"{acm('resume', chat.id)}\nGo on"}])
    connect("codex", later.id).call("resume", chat=chat.id)
    forget(acm, chat.id)
    assert WORD not in acm("resume", later.id)


@pytest.mark.parametrize("target", ["job", "its chat"])
def test_a_job_is_erased_with_its_files_and_its_chat(acm, state, server, standin, target):
    standin("codex", do.transcript({"assistant": TEXT}), do.say(TEXT))
    (job,) = acm.json("delegate", "codex", f"Look into the {WORD}")["jobs"]
    assert len(hits(acm)) == 2
    forget(acm, job["id"] if target == "job" else job["chat"])
    assert_gone(acm, state)


def test_a_record_is_erased(acm, state, server):
    forget(
        acm,
        server.call("record", action_type="note", summary=TEXT, outcome=WORD, metadata={"a": WORD})[
            "id"
        ],
    )
    assert_gone(acm, state)


@pytest.mark.parametrize("named", ["project", "by its path"])
def test_a_project_is_erased_and_others_are_not(
    acm, project, state, server, standin, chat, tmp_path, named
):
    other = acm.using(cwd=make_repo(tmp_path / "other"))
    other("note", "The kiosk opens at ten")
    CodexChat(other.cwd, [{"user": "Paint the kiosk"}])
    standin("codex", do.say(TEXT))
    server.call("context", thread=f"The {WORD} thread", hold=[f"{WORD}.md"])
    server.call("note_add", text=TEXT)
    server.call("note_add", text="The kiosk rule holds everywhere", scope="global")
    server.call("record", action_type="note", summary=TEXT, outcome="Fine")
    server.call("delegate", summary=TEXT, tasks=[{"to": "codex", "task": TEXT}])
    acm("index", "--all")
    forget(acm, "project") if named == "project" else forget(other, project)
    assert_gone(acm, state)
    assert len(other.json("search", "kiosk")["hits"]) == 3
    server.call("note_add", text=f"A new {WORD}")
    forget(other, other.json("note", "Anything")["id"])
    assert hits(acm) == [f"A new {WORD}"]


@pytest.mark.parametrize("target", ["note", "chat", "project"])
@pytest.mark.parametrize("command", ["restore", "import"])
def test_a_backup_is_named_and_brings_nothing_back(acm, state, chat, tmp_path, target, command):
    if target == "note":
        chat.path.unlink()
    clean = acm.json("backup", "--to", tmp_path / "clean")["path"]
    name = chat.id if target == "chat" else acm.json("note", TEXT)["id"]
    acm("index")
    backups = [acm.json("backup")["path"], acm.json("backup", "--to", tmp_path / "backup")["path"]]
    still_in = forget(acm, "project" if target == "project" else name)["still_in"]
    assert set(backups) <= set(still_in)
    assert target == "project" or clean not in still_in
    acm(command, backups[1])
    assert_gone(acm, state)


def test_a_shared_file_is_named_and_brings_nothing_back(acm, project, state, tmp_path):
    shared = project / ".context/CONTEXT.md"
    acm("share")
    note = acm.json("note", TEXT, "--tier", "long")["id"]
    assert forget(acm, note)["still_in"] == [str(shared)]
    git(project, "add", "--all")
    git(project, "commit", "--quiet", "--message", "Share")
    git(project, "worktree", "add", "--quiet", tmp_path / "side")
    acm("note", "A later note", "--tier", "long")
    assert hits(acm.using(cwd=tmp_path / "side")) == []
    acm("import", shared)
    assert_gone(acm, state)


def test_a_note_written_by_hand_in_a_shared_file_stays_forgotten(acm, project, state):
    shared = write(project / ".context/CONTEXT.md", f"## Deals\n\n{TEXT}\n")
    (note,) = acm.json("notes")["notes"]
    assert forget(acm, note["id"])["still_in"] == [str(shared)]
    write(shared, f"## Ferries\n\nAt nine\n\n## Deals\n\n{TEXT}\n")
    assert_gone(acm, state)


def test_a_handoff_file_brings_nothing_back(acm, state, chat, tmp_path):
    acm("resume", "--out", tmp_path / "handoff")
    forget(acm, chat.id)
    acm.run("resume", "--from", tmp_path / "handoff", code=1)
    assert_gone(acm, state)


def test_a_chat_that_says_the_same_is_named(acm, chat):
    acm("index")
    assert chat.id in str(forget(acm, acm.json("note", TEXT)["id"])["still_in"])


def test_a_chat_store_that_was_set_aside_is_named(acm, state, chat):
    acm("index")
    with (state / "chats.sqlite3").open("r+b") as file:
        file.write(b"damage")
    acm("index")
    still_in = forget(acm, chat.id)["still_in"]
    assert {str(state / path) for path in [*holding(state, WORD), chat.path]} == set(still_in)


@pytest.mark.parametrize("moment", ["rebuild", "VACUUM", "DELETE FROM events"])
def test_a_forget_that_was_killed_can_be_run_again(acm, state, server, chat, moment):
    acm("index")
    under(acm, killed_at_statement(moment)).run("forget", chat.id, "--yes", code=-9)
    assert hits(acm) == []
    forget(acm, chat.id)
    assert_gone(acm, state)


@pytest.mark.parametrize(
    ("answer", "erased"), [("", False), ("\n", False), ("no\n", False), ("y\n", True)]
)
def test_it_asks_first(acm, answer, erased):
    done = acm.run("forget", acm.json("note", TEXT)["id"], stdin=answer, code=int(not erased))
    assert TEXT in done.stderr
    assert hits(acm) == ([] if erased else [TEXT])


@pytest.mark.parametrize("target", ["n_000000000000", "j_0", "r_0", "nochat", ":", "claude:"])
def test_an_unknown_target_erases_nothing(acm, chat, target):
    acm.run("forget", target, "--yes", code=1)
    assert len(hits(acm)) == 2


def test_a_project_with_a_job_at_work_is_refused(acm, standin, tmp_path):
    standin("codex", do.wait_for(tmp_path / "never"))
    acm("note", TEXT)
    acm("delegate", "codex", "Work", "--seconds", "0")
    assert "Cancel" in acm.json("forget", "project", "--yes", code=1)["message"]
    assert hits(acm) == [TEXT]


# exclude


def test_an_excluded_folders_chats_are_never_copied(acm, project, state, connect, chat, tmp_path):
    git(project, "worktree", "add", "--quiet", tmp_path / "side")
    CodexChat(tmp_path / "side", [{"user": TEXT}])
    CodexChat(make_repo(project.with_name("trip2")), [{"user": "Paint the kiosk"}])
    (tmp_path / "link").symlink_to(project)
    acm("config", "exclude", tmp_path / "link")
    assert acm.json("index", "--all")["indexed"] == 1
    server = connect("claude", chat.id)
    server.call("note_add", text="A deal is near")
    listed = server.call("chats")
    assert "chats" not in listed
    assert "exclude" in listed["problems"][0]
    assert acm.json("resume", chat.id, code=1)["error"] == "not_found"
    assert_gone(acm, state)


@pytest.mark.parametrize("command", ["restore", "import"])
def test_excluding_erases_the_copies_already_made_until_it_is_unset(
    acm, project, state, server, command
):
    (project / "private").mkdir()
    ClaudeChat(project / "private", [{"user": TEXT}])
    ClaudeChat(project, [{"user": "Paint the kiosk"}])
    assert hits(acm) == [TEXT]
    backup = acm.json("backup")["path"]
    acm("config", "exclude", "private")
    acm(command, backup)
    assert_gone(acm, state)
    assert acm.json("search", "kiosk")["hits"]
    acm("config", "exclude", "--unset")
    assert hits(acm) == [TEXT]


# keep_days


def test_copies_older_than_keep_days_are_erased_and_not_made_again(acm, project, state, server):
    old = ClaudeChat(project, [{"user": "Some news"}, {"user": TEXT}], at=time.time() - 31 * DAY)
    recent = ClaudeChat(project, [{"user": "Paint the kiosk"}], at=time.time() - 29 * DAY)
    assert hits(acm) == [TEXT]
    recent.path.unlink()
    acm("config", "keep_days", "30")
    old.path.touch()  # agents touch old files
    assert WORD in acm("resume", old.id)  # its agent still has it
    assert_gone(acm, state)
    assert acm.json("search", "kiosk")["hits"]


@pytest.mark.parametrize(
    "command", [("search", "ferry"), ("index",), ("tidy",)], ids=lambda command: command[0]
)
def test_a_copy_goes_when_its_time_is_up(acm, state, chat, command):
    acm("config", "keep_days", "30")
    acm("index")
    chat.path.unlink()
    query(state / "chats.sqlite3", "UPDATE chats SET updated = updated - ?", 31 * DAY)
    acm(*command)
    assert query(state / "chats.sqlite3", "SELECT text FROM events") == []
    assert "chats" not in acm.json("chats")


@pytest.mark.parametrize(
    "setting",
    [("keep_days", "0"), ("keep_days", "soon"), ("keep_days", "1", "2"), ("agents", "nobody")],
    ids=" ".join,
)
def test_a_bad_setting_is_refused(acm, setting):
    assert acm.run("config", *setting, code=None).returncode in (1, 2)
    assert acm.json("config", setting[0])["settings"][0]["value"] == ""


# agents


@pytest.mark.parametrize("agent", ["gemini", None])
def test_chats_go_to_no_agent_but_those_named(acm, project, connect, chat, agent):
    acm("config", "agents", "claude,codex")
    acm("index")
    note = connect("claude", chat.id).call("note_add", text="A deal is near", tier="long")["id"]
    outsider = connect(agent)
    for tool, arguments in {
        "chats": {},
        "resume": {"chat": chat.id},
        "read": {"id": f"{chat.id}#1"},
    }.items():
        assert "config agents" in outsider.error(tool, **arguments)["message"]
    outsider.error("note_add", text="Cited", sources=[f"{chat.id}#1"])
    replies = {
        "search": outsider.call("note_search", query=WORD),
        "note": outsider.call("read", id=note),
        "context": outsider.call("context"),
        "all": acm.json("search", "--all", WORD, "--harness", "gemini"),
        "hook": acm(
            "hook",
            "start",
            "--harness",
            "gemini",
            stdin=json.dumps({"session_id": "a", "cwd": str(project)}),
        ),
    }
    assert "A deal is near" in replies["hook"]
    assert {name: reply for name, reply in replies.items() if WORD in str(reply)} == {}


def test_the_named_agents_the_user_and_other_projects_are_not_restricted(
    acm, connect, chat, tmp_path
):
    acm("config", "agents", "codex")
    assert connect("codex").call("resume")["messages"][0]["text"] == TEXT
    assert TEXT in hits(acm)
    elsewhere = CodexChat(make_repo(tmp_path / "other"), [{"user": "Paint the kiosk"}])
    assert connect("gemini", cwd=elsewhere.folder).call("resume")["chat"] == elsewhere.id


@pytest.mark.parametrize("command", [("resume", "--in"), ("tidy", "--with")], ids=" ".join)
def test_no_command_hands_a_chat_to_another_agent(acm, standin, chat, command):
    outsider = standin("codex")
    acm("config", "agents", "claude")
    assert acm.json(*command, "codex", code=1)["error"] == "not_allowed"
    assert outsider.runs == []


def test_failover_passes_over_an_agent_that_is_not_named(acm, standin):
    standin("codex", do.replay("limit"))
    outsider, named = standin("gemini"), standin("claude")
    acm("config", "agents", "codex", "claude")
    (job,) = acm.json("delegate", "codex", "Work", "--fallback", "gemini,claude")["jobs"]
    assert (job["agent"], job["state"]) == ("claude", "done")
    assert (len(outsider.runs), len(named.runs)) == (0, 1)


def test_a_restore_over_a_damaged_store_brings_nothing_forgotten_back(acm, state):
    kept, doomed = (
        acm.json("note", text)["id"] for text in ("Use tabs", "The door code is on the fridge")
    )
    backup = acm.json("backup")["path"]
    acm("forget", doomed, "--yes")
    (state / "memory.sqlite3").write_bytes(b"damaged" * 1000)
    acm("restore", backup)
    assert [note["id"] for note in acm.json("notes")["notes"]] == [kept]


def test_the_name_of_a_subfolder_does_not_stand_for_the_project(acm, project):
    acm("note", TEXT)
    (project / "db").mkdir()
    acm.run("forget", "db", "--yes", code=1)
    assert hits(acm) == [TEXT]


@pytest.mark.parametrize("is_whole_project", [False, True])
def test_the_agents_own_file_is_named_as_still_holding_a_chat(acm, chat, is_whole_project):
    assert forget(acm, "project" if is_whole_project else chat.id)["still_in"] == [str(chat.path)]


def test_many_such_files_are_counted(acm, project):
    for _ in range(32):
        ClaudeChat(project, [{"user": TEXT}])
    *named, count = forget(acm, "project")["still_in"]
    assert (len(named), count) == (30, "2 more of the agents' own files")


def test_a_person_is_told_which_copies_cannot_be_listed(acm):
    note = acm.json("note", "Quokka accounts never expire")["id"]
    assert "chats that were told it" in acm("forget", note, "--yes")


def test_a_context_file_that_has_gone_with_its_worktree_is_not_named(acm, project, tmp_path):
    note = acm.json("note", "Quokka accounts never expire", "--tier", "long")["id"]
    acm("share")
    commit(project, {})
    git(project, "worktree", "add", tmp_path / "side")
    acm("notes", "--repo", tmp_path / "side")
    git(project, "worktree", "remove", "--force", tmp_path / "side")
    assert acm.json("forget", note, "--yes")["still_in"] == [str(project / ".context/CONTEXT.md")]
