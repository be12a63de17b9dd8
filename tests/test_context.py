"""`context`: threads, what is new, its budget, and what other chats' transcripts show."""

import time

import pytest

from support.chats import FORMS, ClaudeChat, CodexChat
from support.repos import git, make_repo, write


def texts(picture):
    return [note["text"] for note in picture.get("notes", ())]


def editing(picture):
    return sorted((entry["path"], entry["agent"]) for entry in picture.get("editing", ()))


def edits(path, minutes_ago=1, **action):
    return {
        "user": "Fix it",
        "actions": [{"edit": path, **action}],
        "at": time.time() - 60 * minutes_ago,
    }


# Threads


def test_a_chat_gets_a_thread_when_it_first_notes(connect):
    codex = connect("codex")
    assert "thread" not in codex.call("context")
    note = codex.call("note_add", text="Use tabs")["id"]
    picture = codex.call("context", full=True)
    assert picture["thread"]["id"].startswith("t_") and picture["thread"]["name"]
    assert [(entry["by"], entry["kind"], entry.get("id")) for entry in picture["timeline"]] == [
        ("codex", "joined", None),
        ("codex", "note", note),
    ]
    assert picture["notes"][0].items() >= {"id": note, "text": "Use tabs", "by": "codex"}.items()
    assert picture["notes"][0]["at"].startswith(time.strftime("%Y-", time.gmtime()))


def test_a_thread_is_named_after_what_the_user_asked(connect, project):
    codex = connect("codex", CodexChat(project, [{"user": "Plan the Kyoto trip"}]).id)
    codex.call("note_add", text="Use tabs")
    assert codex.call("context")["thread"]["name"] == "Plan the Kyoto trip"


@pytest.mark.parametrize("by", ["id", "name"])
def test_a_new_chat_sees_the_open_threads_and_can_join_one(connect, by):
    codex, claude = connect("codex"), connect("claude")
    thread = codex.call("context", thread="Hotels")["thread"]
    codex.call("note_add", text="Book by Friday")
    assert [(one["id"], one["name"]) for one in claude.call("context")["open_threads"]] == [
        (thread["id"], "Hotels")
    ]
    joined = claude.call("context", thread=thread[by])
    assert joined["thread"] == thread and "open_threads" not in joined
    assert [(entry["by"], entry["kind"]) for entry in joined["timeline"]] == [
        ("codex", "joined"),
        ("codex", "note"),
        ("claude", "joined"),
    ]
    assert "Book by Friday" in claude.call("read", id=thread["id"])["text"]


def test_done_closes_a_thread_and_new_work_reopens_it(connect):
    codex, claude = connect("codex"), connect("claude")
    thread = codex.call("context", thread="Hotels")["thread"]["id"]
    codex.call("context", done=True)
    codex.call("context")
    assert "open_threads" not in claude.call("context")
    codex.call("note_add", text="One more night")
    assert [one["id"] for one in claude.call("context")["open_threads"]] == [thread]


def test_another_projects_thread_cannot_be_joined_or_read(connect, tmp_path):
    codex = connect("codex")
    thread = codex.call("context", thread="Hotels", repo_path=make_repo(tmp_path / "other"))[
        "thread"
    ]["id"]
    assert (
        codex.error("context", thread=thread)["error"]
        == codex.error("read", id=thread)["error"]
        == "not_found"
    )
    assert "open_threads" not in codex.call("context")


def test_two_chats_on_one_server_stay_two(connect):
    codex = connect("codex", "first")
    codex.call("context", thread="Hotels")
    codex.call("note_add", text="Use tabs")
    codex.call("context")
    codex.chat = "second"
    picture = codex.call("context")
    assert "thread" not in picture and texts(picture) == ["Use tabs"]


def test_working_lists_the_live_chats(connect):
    codex, claude = connect("codex"), connect("claude")
    codex.call("context")
    assert ("codex", codex.chat) in [
        (one["agent"], one["chat"]) for one in claude.call("context")["working"]
    ]
    codex.discard()
    assert [one["agent"] for one in claude.call("context")["working"]] == ["claude"]


# What is new


@pytest.mark.parametrize("agent", ["codex", "claude", None])
def test_when_nothing_is_new_the_answer_is_under_300_bytes(connect, project, agent):
    CodexChat(project, [edits("a.py")], "limit")
    CodexChat(project, [edits("c.py")])
    other, client = connect("gemini"), connect(agent)
    other.call("note_add", text="README.md has the plan")
    other.call("record", action_type="test", summary="Ran", outcome="Passed")
    other.call("context", hold=["b.py"], thread="Plans")
    write(project / "README.md", "changed")
    first = client.call("context", thread="京都" * 100)
    assert first.keys() >= {
        "thread",
        "timeline",
        "notes",
        "stale",
        "open_threads",
        "held",
        "editing",
        "stopped",
    }
    assert first["recent"][0]["text"].startswith("Ran")
    client.call("context")
    assert len(client.text.encode()) < 300
    assert client.call("context", full=True) == first


def test_later_calls_give_only_what_is_new(connect):
    codex, claude = connect("codex"), connect("claude")
    old = codex.call("note_add", text="The port is 80")["id"]
    codex.call("note_add", text="Use tabs")
    claude.call("context")
    codex.call("note_add", text="The port is 8080", supersedes=old)
    news = claude.call("context")
    assert (texts(news), news["ended"]) == (["The port is 8080"], [old])
    assert "notes" not in claude.call("context")
    assert sorted(texts(claude.call("context", full=True))) == ["The port is 8080", "Use tabs"]


def test_a_chats_first_note_does_not_make_everything_new_again(connect):
    codex, claude = connect("codex"), connect("claude")
    codex.call("note_add", text="Use tabs")
    assert texts(claude.call("context")) == ["Use tabs"]
    claude.call("note_add", text="Book by Friday")
    assert "Use tabs" not in texts(claude.call("context"))


def test_what_a_chat_was_told_outlives_its_server(connect):
    first = connect("claude")
    first.call("note_add", text="Use tabs")
    first.call("context")
    first.close()
    again = connect("claude", first.chat).call("context")
    assert again["thread"] and "notes" not in again


def test_a_chat_that_was_continued_elsewhere_is_told_what_happened_there(connect, project):
    codex, claude = (
        connect("codex", CodexChat(project, [{"user": "Plan the trip"}], "limit").id),
        connect("claude"),
    )
    codex.call("context")
    claude.call("resume", source="codex")
    claude.call("note_add", text="The hotel is booked")
    news = codex.call("context")
    assert [(one["agent"], one["chat"]) for one in news["continued"]] == [("claude", claude.chat)]
    assert (news["timeline"][-1]["by"], news["timeline"][-1]["text"]) == (
        "claude",
        "The hotel is booked",
    )
    assert "continued" not in codex.call("context")


# The budget


def test_a_thousand_notes_fit_with_the_most_relevant_first_and_the_rest_counted(connect):
    codex, claude = connect("codex"), connect("claude")
    ours = claude.call("note_add", text="We are choosing hotels")["id"]
    rule = codex.call("note_add", text="Always use tabs", tier="long")["id"]
    rest = [codex.call("note_add", text=f"Finding{number}")["id"] for number in range(998)]
    picture = claude.call("context")
    assert len(claude.text.encode()) <= 8000
    ids = [note["id"] for note in picture["notes"]]
    assert set(ids[:2]) == {ours, rule} and ids[2] == rest[-1]
    assert len(ids) + picture["omitted"] == 1000
    following = f"notes#{len(ids) + 1}"
    assert following in picture["next"]
    while following:
        page = claude.call("read", id=following)
        assert len(claude.text.encode()) <= 16000
        ids, following = ids + [note["id"] for note in page["notes"]], page.get("next")
    assert sorted(ids) == sorted([ours, rule, *rest])


def test_a_crowded_project_still_fits_and_still_shows_notes(connect, project):
    paths = [f"src/{'deep/' * 10}file{number}.py" for number in range(200)]
    CodexChat(
        project,
        [{"user": "Fix", "actions": [{"edit": path} for path in paths], "at": time.time() - 60}],
    )
    codex, claude = connect("codex"), connect("claude")
    codex.call("context", hold=paths)
    codex.call("note_add", text="京" * 16000)
    picture = claude.call("context", hold=paths)
    assert len(claude.text.encode()) <= 8000
    assert picture["notes"] and picture["busy"]
    assert all(
        len(picture[key]) + picture["cut"][key] == 200 for key in ("busy", "held", "editing")
    )


def test_the_nearest_notes_rank_first(acm, connect, project, tmp_path):
    git(project, "worktree", "add", "-b", "side", tmp_path / "side")
    (project / "web").mkdir()
    for name, folder in (
        ("subfolder", project / "web"),
        ("worktree", project),
        ("elsewhere", tmp_path / "side"),
    ):
        acm.using(cwd=folder)("note", name)
    assert texts(connect(cwd=project / "web").call("context")) == [
        "subfolder",
        "worktree",
        "elsewhere",
    ]
    assert texts(connect(cwd=tmp_path / "side").call("context"))[0] == "elsewhere"


# Collisions that nobody declared


@pytest.mark.parametrize("form", FORMS)
def test_editing_lists_what_other_chats_changed_in_the_last_15_minutes(connect, project, form):
    turns = [
        edits("old.py", 17),
        edits("src/new.py", 13),
        edits("failed.py", failed=True),
        edits("src/new.py"),
    ]
    FORMS[form](project, turns)
    assert editing(connect().call("context")) == [("src/new.py", form.partition("-")[0])]


def test_editing_leaves_out_the_callers_own_and_other_worktrees(connect, project, tmp_path):
    for name in (tmp_path / "side", project / "nested"):
        git(project, "worktree", "add", name)
        CodexChat(name, [edits("side.py")])
    CodexChat(make_repo(tmp_path / "other"), [edits("other.py")])
    CodexChat(project, [edits(str(tmp_path / "outside.py"))])
    (project / "web").mkdir()
    ClaudeChat(project / "web", [edits("theirs.py")])
    own = ClaudeChat(project, [edits("ours.py")])
    assert editing(connect("claude", own.id).call("context")) == [("web/theirs.py", "claude")]
    assert editing(connect(cwd=tmp_path / "side").call("context")) == [("side.py", "codex")]


def test_a_running_server_sees_a_later_edit(connect, project):
    chat, client = CodexChat(project, [{"user": "Look around"}]), connect()
    assert "editing" not in client.call("context")
    chat.add([edits("a.py", 0)], "unfinished")
    assert editing(client.call("context")) == [("a.py", "codex")]


@pytest.mark.parametrize("form", FORMS)
def test_stopped_lists_chats_that_hit_a_limit_until_they_are_continued(connect, project, form):
    chats = {
        ending: FORMS[form](project, [{"user": "Plan"}], ending)
        for ending in ("done", "limit", "interrupted")
    }
    client = connect("gemini")
    assert [(one["agent"], one["chat"]) for one in client.call("context")["stopped"]] == [
        (form.partition("-")[0], chats["limit"].id)
    ]
    client.call("resume", chat=chats["limit"].id)
    assert "stopped" not in connect().call("context")


def test_a_chat_that_went_on_by_itself_is_no_longer_stopped(connect, project):
    chat, client = CodexChat(project, [{"user": "Plan"}], "limit"), connect()
    assert client.call("context")["stopped"]
    assert "stopped" not in connect("codex", chat.id).call("context")
    chat.add([{"user": "Go on"}])
    assert "stopped" not in client.call("context", full=True)


def test_a_stopped_chat_is_not_hidden_by_newer_ones(connect, project):
    stopped = CodexChat(project, [{"user": "Plan"}], "limit")
    for _ in range(20):
        ClaudeChat(project, [{"user": "A quick question"}], at=time.time() - 60)
    assert [one["chat"] for one in connect().call("context").get("stopped", ())] == [stopped.id]
