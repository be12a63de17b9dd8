"""Profiles keep memories apart; global notes reach every project of one."""

import json

import pytest

from support import standin as do
from support.jobs import Boss, runs_acm
from support.repos import snapshot
from support.sharing import CONTEXT, hook, notes, other_project, remember, texts


def profile(acm, name):
    return acm.using(flags=("--profile", name) if name else ())


@pytest.mark.parametrize(("ours", "theirs"), [("work", ""), ("", "work"), ("work", "personal")])
def test_nothing_of_one_profile_shows_under_another(acm, connect, standin, project, ours, theirs):
    standin("codex", do.say("The zebra job is done."))
    own, other = profile(acm, ours), profile(acm, theirs)
    boss = Boss(own)
    ids = [
        boss.call("context", thread="The zebra thread", hold=["README.md"])["thread"]["id"],
        boss.call("note_add", text="A zebra note", tier="long")["id"],
        boss.call("note_add", text="A global zebra", scope="global")["id"],
        boss.call("record", action_type="test", summary="Tested the zebra", outcome="It passed")[
            "id"
        ],
        boss.run("codex", "Count the zebra")["id"],
    ]
    edit = {
        "session_id": "another",
        "cwd": str(project),
        "tool_name": "Edit",
        "tool_input": {"file_path": "README.md"},
    }

    def everything(cli):
        client = connect("claude", flags=cli.flags)
        tools = [
            ("context", {}),
            ("note_search", {"query": "zebra"}),
            ("chats", {}),
            ("resume", {}),
        ]
        tools += [("delegate_wait", {"seconds": 0}), ("read", {"id": "notes"})]
        commands = [
            (),
            ("status",),
            ("notes", "--history"),
            ("log", "--all"),
            ("search", "zebra", "--all"),
            ("tidy",),
        ]
        shown = [json.dumps(client.attempt(tool, **arguments)) for tool, arguments in tools]
        shown += [cli(*command) for command in commands]
        return "\n".join(
            [
                *shown,
                hook(cli, "start"),
                cli("hook", "edit", "--harness=claude", stdin=json.dumps(edit)),
            ]
        )

    remember(other, "A note, so that this store exists")
    marks = [*ids, "zebra", "README.md"]
    there, here = everything(other), everything(own)
    assert [mark for mark in marks if mark in there] == []
    assert [mark for mark in marks if mark in here] == marks
    stranger = connect("claude", boss.chat, flags=other.flags)
    refusals = [stranger.error("read", id=key) for key in ids]
    refusals.append(stranger.error("context", thread=ids[0]))
    refusals.append(stranger.error("note_mark", id=ids[1], as_="retracted"))
    refusals.append(stranger.error("note_add", text="Another", supersedes=ids[2]))
    refusals.append(stranger.error("job", id=ids[4], action="reply", text="Again"))
    assert {refusal["error"] for refusal in refusals} == {"not_found"}
    with open(other.json("backup")["path"], "rb") as backup:
        assert backup.read().count(b"zebra") == 0


def test_the_flag_wins_over_the_variable_which_hooks_follow_too(acm):
    by_variable = acm.using(env={"ACM_PROFILE": "work"})
    remember(by_variable, "For work")
    remember(by_variable, "For home", "--profile", "personal")
    assert [texts(profile(acm, name)) for name in ("work", "personal", "")] == [
        ["For work"],
        ["For home"],
        [],
    ]
    assert "For work" in hook(by_variable, "start")
    assert "For work" not in hook(acm, "start")


def test_a_profile_is_never_a_tool_argument(acm, connect):
    remember(acm, "In the default")
    codex = connect("codex", flags=("--profile", "work"))
    assert [
        name
        for name, tool in codex.tools().items()
        if "profile" in tool["inputSchema"]["properties"]
    ] == []
    codex.call("note_add", text="For work", profile="personal")
    assert [note["text"] for note in codex.call("context", profile="")["notes"]] == ["For work"]
    assert texts(profile(acm, "personal")) == []


@pytest.mark.parametrize("name", ["a", "Work-2.0_x", "x" * 64, "jobs", "memory.sqlite3", "-x"])
def test_a_valid_name_is_a_store_of_its_own(acm, name):
    remember(acm, "In the default")
    remember(profile(acm, name), "In the profile")
    assert (texts(acm), texts(profile(acm, name))) == (["In the default"], ["In the profile"])


@pytest.mark.parametrize("name", ["x" * 65, "a/b", "../out", ".", "..", "a b", "é", "work\n"])
def test_a_bad_name_is_refused_and_makes_nothing(acm, state, name):
    for cli in (profile(acm, name), acm.using(env={"ACM_PROFILE": name})):
        assert "1 to 64" in cli.run("note", "Use tabs", code=2).stderr
    assert not state.exists()


@pytest.mark.parametrize("bare", [False, True], ids=["inherited", "bare"])
def test_a_job_inherits_its_profile(acm, standin, bare):
    work = profile(acm, "work")
    remember(work, "For work")
    remember(acm, "In the default")
    codex = standin("codex", runs_acm(acm, "note", "From the worker", bare=bare), do.say("Done."))
    assert Boss(work).run("codex")["state"] == "done"
    assert (texts(work), texts(acm)) == (["For work", "From the worker"], ["In the default"])
    assert "For work" in codex.started().stdin
    assert "In the default" not in codex.started().stdin


def test_a_worker_cannot_choose_another_profile(acm, standin):
    remember(profile(acm, "personal"), "For home")
    codex = standin("codex", runs_acm(acm, "notes", "--profile", "personal"), do.say("Done."))
    remember(acm, "In the default")
    Boss(acm).run("codex")
    assert [note["text"] for note in json.loads(codex.started().ran[0]["output"])["notes"]] == [
        "In the default"
    ]


def test_sharing_and_settings_belong_to_one_profile(acm, project):
    work = profile(acm, "work")
    work("share")
    work("config", "max_jobs", "9")
    before = snapshot(project / ".context")
    remember(acm, "A personal thought")
    assert snapshot(project / ".context") == before
    assert acm.json("config", "max_jobs")["settings"][0]["value"] == "4"
    remember(work, "For the team")
    assert "personal" not in (project / CONTEXT).read_text()


# Scopes


def test_only_a_global_note_reaches_another_project(acm):
    other = other_project(acm)
    for scope in ("project", "private"):
        remember(acm, f"Tabs, says the {scope} note", "--scope", scope)
    key = acm.json("note", "I prefer tabs", "--scope", "global")["id"]
    assert [(note["id"], note["scope"]) for note in other.json("context")["notes"]] == [
        (key, "global")
    ]
    assert [hit["id"] for hit in other.json("search", "tabs")["hits"]] == [key]
    assert "I prefer tabs" in hook(other, "start")
    assert len(notes(acm)) == 3


def test_a_global_note_is_corrected_from_any_project_for_all(acm):
    old = remember(acm, "I prefer tabs", "--scope", "global")
    remember(other_project(acm), "I prefer spaces", "--supersedes", old)
    assert [(note["text"], note["scope"]) for note in notes(acm).values()] == [
        ("I prefer spaces", "global")
    ]


def test_a_correction_of_a_private_note_stays_private(acm, project):
    acm("share")
    remember(
        acm,
        "My laptop is staging",
        "--supersedes",
        remember(acm, "My desktop is staging", "--scope", "private"),
    )
    assert [note["scope"] for note in notes(acm).values()] == ["private"]
    assert "staging" not in (project / CONTEXT).read_text()
