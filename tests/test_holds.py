"""Holds: claiming files and folders, clashes, and the ways in which a hold ends."""

import signal

import pytest

from support.chats import CodexChat
from support.repos import git, make_repo, write
from support.store import sql


@pytest.fixture
def codex(connect):
    return connect("codex")


@pytest.fixture
def claude(connect):
    return connect("claude")


def pairs(entries):
    return [(entry["path"], entry["agent"]) for entry in entries or ()]


def claim(client, *paths, **arguments):
    """What is in the way: nothing when the claim succeeded."""
    return pairs(client.call("context", hold=list(paths), **arguments).get("busy"))


def held(client, **arguments):
    return pairs(client.call("context", full=True, **arguments).get("held"))


def be_quiet(state, minutes):
    sql(state, "UPDATE members SET seen = seen - ? WHERE chat LIKE 'codex:%'", minutes * 60)


def test_a_clash_names_the_holder_and_claims_nothing(codex, claude, acm):
    assert pairs(codex.call("context", thread="Hotels", hold=["b.py"])["held"]) == [
        ("b.py", "codex")
    ]
    (busy,) = claude.call("context", hold=["a.py", "b.py", "c.py"])["busy"]
    assert busy == {"path": "b.py", "agent": "codex", "chat": codex.chat, "purpose": "Hotels"}
    assert (
        claim(claude, "b.py")
        == held(claude)
        == pairs(acm.json("status")["held"])
        == [("b.py", "codex")]
    )


def test_a_folder_covers_what_is_in_it_and_nothing_else(codex, claude):
    claim(codex, "src/", "web/page.js")
    for path in ("src", "src/deep/a.py"):
        assert claim(claude, path) == [("src", "codex")]
    assert claim(claude, "web") == [("web/page.js", "codex")]
    assert len(claim(claude, ".")) == 2
    assert claim(claude, "src2", "sr", "src.py", "web/page.json", "sr_", "%") == []


def test_every_spelling_of_a_path_is_one_hold(codex, claude, project, tmp_path):
    write(project / "src/a.py", "")
    (project / "alias").symlink_to("src")
    (tmp_path / "link").symlink_to(project)
    claim(codex, "src/a.py")
    for path in (
        "./src//a.py",
        "web/../src/a.py",
        "alias/a.py",
        project / "src/a.py",
        tmp_path / "link/src/a.py",
    ):
        assert claim(claude, path) == [("src/a.py", "codex")], path
    for path in ("a.py", "src/a.py", "../src/a.py"):
        assert claim(claude, path, repo_path=project / "src") == [("src/a.py", "codex")], path


def test_a_path_outside_the_project_is_refused_with_the_rest(codex, project, tmp_path):
    (project / "exit").symlink_to(tmp_path)
    for path in (
        "..",
        "../a.py",
        "src/../../a.py",
        tmp_path / "a.py",
        f"{project}2/a.py",
        "exit/a.py",
        "~/a.py",
        "",
    ):
        assert codex.error("context", hold=["a.py", path])["error"] == "outside_project", path
    assert held(codex) == []


def test_a_chat_adds_to_its_holds_and_releases_only_its_own(codex, claude):
    assert (
        claim(codex, "a.py")
        == claim(codex, "a.py", "a.py", "旅 程.md")
        == claim(claude, "c.py")
        == []
    )
    assert held(claude) == [("a.py", "codex"), ("c.py", "claude"), ("旅 程.md", "codex")]
    assert claim(codex, "c.py") and len(held(claude)) == 3
    claim(codex)
    assert held(claude) == [("c.py", "claude")]
    claude.call("context", done=True)
    assert held(codex) == []


def test_a_release_is_news(codex, claude):
    claim(codex, "a.py")
    claude.call("context")
    claim(codex)
    assert claude.call("context")["cleared"] == ["held"]


def test_holds_are_per_worktree(codex, claude, project, tmp_path):
    git(project, "worktree", "add", tmp_path / "side")
    claim(codex, "README.md")
    for folder in (tmp_path / "side", make_repo(tmp_path / "other")):
        assert claim(claude, "README.md", repo_path=folder) == []
        assert held(claude, repo_path=folder) == [("README.md", "claude")]
    assert held(claude) == [("README.md", "codex")]


def test_a_hold_belongs_to_a_chat_and_not_to_its_agent_or_server(codex, connect):
    claim(codex, "a.py")
    assert claim(connect("codex", codex.chat), "a.py") == []
    codex.chat = "another"
    assert claim(codex, "a.py") == [("a.py", "codex")]
    claim(codex)
    assert held(codex) == [("a.py", "codex")]


@pytest.mark.parametrize("agent", ["gemini", None])
def test_chats_that_cannot_be_told_do_not_share_their_holds(connect, agent):
    first, second = connect(agent), connect(agent)
    assert claim(first, "a.py") == claim(first, "a.py") == []
    assert [path for path, _ in claim(second, "a.py")] == ["a.py"]


def test_a_hold_lapses_after_two_quiet_hours_and_does_not_come_back(codex, claude, state):
    claim(codex, "a.py", "src")
    be_quiet(state, 119)
    assert claim(claude, "a.py") == [("a.py", "codex")]
    be_quiet(state, 2)
    assert held(claude) == held(codex) == []
    assert claim(claude, "a.py", "src/b.py") == []


def test_any_call_renews_a_hold(codex, claude, state):
    claim(codex, "a.py")
    for tool, arguments in {
        "context": {},
        "note_add": {"text": "Use tabs"},
        "note_mark": {"id": "n_0", "as": "useful"},
        "note_search": {"query": "tabs"},
        "read": {"id": "n_0"},
        "chats": {},
        "resume": {},
        "record": {"action_type": "test", "summary": "Ran", "outcome": "Passed"},
        "delegate_wait": {},
    }.items():
        be_quiet(state, 100)
        codex.attempt(tool, **arguments)
        assert held(claude) == [("a.py", "codex")], tool
    be_quiet(state, 100)
    assert held(claude) == [("a.py", "codex")]


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, signal.SIGTERM, None], ids=["killed", "terminated", "closed"]
)
def test_a_hold_lapses_at_once_when_its_server_dies(codex, claude, connect, ending):
    claim(codex, "a.py", "b.py")
    if ending:
        codex.process.send_signal(ending)
    codex.close()
    assert held(connect("codex", codex.chat)) == []
    assert claim(claude, "a.py") == []


def test_resuming_takes_over_the_holds(connect, claude, project):
    codex = connect("codex", CodexChat(project, [{"user": "Plan the trip"}], "limit").id)
    claim(codex, "a.py")
    claude.call("resume", source="codex")
    assert claim(codex, "a.py") == [("a.py", "claude")]
    codex.discard()
    assert held(claude) == [("a.py", "claude")]


def test_a_hold_from_a_shell_outlives_its_command(acm, claude):
    acm("context", "--hold", "a.py", "b.py")
    assert [path for path, _ in claim(claude, "a.py")] == ["a.py"]
    acm("context", "--release")
    assert held(claude) == []


def test_the_user_can_free_any_hold_but_a_model_cannot(codex, claude, acm):
    claim(codex, "a.py", "src")
    claude.call("context", release=["a.py"])
    assert acm.json("context", "--release", "src/b.py")["released"] == ["src"]
    assert held(claude) == [("a.py", "codex")]


def test_releasing_what_nobody_holds_says_so(acm):
    assert "nobody holds" in acm("context", "--release", "a.py")


def test_one_command_releases_one_path_and_holds_another(acm):
    acm("context", "--hold", "a.py", "--hold", "b.py")
    acm("context", "--release", "a.py", "--hold", "c.py")
    assert [entry["path"] for entry in acm.json("status")["held"]] == ["b.py", "c.py"]
