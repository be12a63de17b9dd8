"""pi's chats: a tree of entries in each file, of which the last line's branch is the chat."""

import json

import pytest

from support import samples
from support.pi import PiChat, text
from support.reading import check_chat, ending, events, hits, jsonl, listing, move
from support.repos import make_repo, write

CHAT = "5d1c7a52-0b7e-4c55-9a41-6f2e8d3b9c10"
QUOTA = '429: {"message":"You exceeded your current quota.","type":"insufficient_quota"}'


@pytest.fixture
def chat(project):
    return PiChat(project)


def who(client):
    (own,) = (one for one in client.call("context", full=True)["working"] if one.get("own"))
    return own["agent"], own.get("chat")


def test_sample(acm, project):
    (path,) = samples.install(project, "pi")
    assert path.parent.name == samples.pi_slug(project)
    found = events(acm, CHAT)
    # The extension of the sample added a word to each result, where acm's adds its news.
    assert found[0].startswith("user: Write a packing list.\n@write a.md no\n")
    assert found[1:4] == ["attempt: edit a.md\nWHY_edit_1 held", *["edit: packing.md"] * 2]
    assert "echo $PI_SESSION_ID; exit 3" in found[4]
    assert found[5:] == [
        "assistant: The list is in packing.md.",
        "user: Add the rail pass.\n@limit",
    ]
    handoff = acm.json("resume", CHAT)
    assert (handoff["ended"], handoff["files"]) == ("limit", ["packing.md"])
    assert listing(acm)[CHAT]["agent"] == "pi"
    assert "CTX_prompt" not in json.dumps(handoff)


def test_a_failed_command_keeps_its_exit_code_though_another_extension_adds_to_it(acm, project):
    samples.install(project, "pi")
    failed = f"command: echo $PI_SESSION_ID; exit 3\n(exit 3)\n{CHAT}"
    assert events(acm, CHAT)[4].startswith(failed)


def test_a_failed_command(acm, chat):
    output = "Command exited with code 7\nboom"
    chat.use("bash", {"command": "make"}, f"{output}\n\nCommand exited with code 2", failed=True)
    assert acm.json("resume", chat.id)["failed"] == {"command": "make", "exit": 2, "output": output}


def test_only_edits_and_commands_that_happened_count(acm, chat):
    chat.use("read", {"path": "read.md"}, "Text")
    chat.use("edit", {"path": "failed.md", "edits": []}, "No match", failed=True)
    chat.use("bash", {"command": "sleep 9"}, "Command timed out after 1 seconds", failed=True)
    chat.use("write", {"path": "a.md", "content": "x"}, "Successfully wrote to a.md")
    chat.say("Done.")
    expected = [
        "user: go",
        "attempt: edit failed.md\nNo match",
        "attempt: sleep 9\nCommand timed out after 1 seconds",
        "edit: a.md",
        "assistant: Done.",
    ]
    check_chat(acm, chat.id, "done", expected)


def test_its_shell_on_windows_runs_commands_too(acm, chat):
    chat.use("powershell", {"command": "dir"}, "a.md")
    assert events(acm, chat.id) == ["user: go", "command: dir\na.md"]


def test_only_what_the_user_and_the_model_said_is_speech(acm, chat):
    chat.message("system", content="Be brief", sections={"cwd": "/"})
    chat.add("custom_message", customType="x", content="An extension's words", display=True)
    chat.message("custom", customType="x", content="More of them", display=True)
    chat.message("some-later-role", content="Unknown")
    chat.add("custom", customType="x", data={"count": 42})
    chat.message("user", content="A plain string")
    chat.message("user", content=[text("See this"), {"type": "image", "data": "aGk="}])
    thought = {"type": "thinking", "thinking": "Hmm"}
    said = chat.message("assistant", content=[thought, text("Done.")], stopReason="stop")
    chat.add("label", targetId=said, label="checkpoint")
    chat.add("usage", kind="cache_warm", usage={"input": 0})
    chat.add("model_change", provider="openai", modelId="gpt-4o")
    expected = ["user: go", "user: A plain string", "user: See this", "assistant: Done."]
    check_chat(acm, chat.id, "done", expected)


# Branches and compaction


def test_a_branch_that_was_left_is_no_part_of_the_chat(acm, chat):
    fork = chat.say("Where to?")
    chat.ask("Visit Porto")
    left = chat.say("Porto it is.")
    assert hits(acm, "Visit") == ["user: Visit Porto"]
    chat.leaf = fork
    chat.add("branch_summary", fromId=left, summary="The branch explored Porto")
    chat.ask("Take Nara")
    chat.say("Nara it is.")
    expected = ["user: go", "assistant: Where to?", "user: Take Nara", "assistant: Nara it is."]
    check_chat(acm, chat.id, "done", expected)
    found = acm.json("search", "Porto")["hits"]
    assert [hit.get("abandoned") for hit in found] == [True, True]


def test_going_back_to_a_branch_brings_it_back(acm, chat):
    fork = chat.say("Where to?")
    first = chat.ask("Visit Porto")
    chat.leaf = fork
    chat.ask("Take Nara")
    assert hits(acm, "Nara") == ["user: Take Nara"]
    chat.leaf = first
    chat.say("Porto it is.")
    expected = ["user: go", "assistant: Where to?", "user: Visit Porto", "assistant: Porto it is."]
    check_chat(acm, chat.id, "done", expected)


def test_a_new_root_starts_the_chat_afresh(acm, chat):
    chat.say("Where to?")
    chat.leaf = None
    chat.ask("Take Nara")
    check_chat(acm, chat.id, "unfinished", ["user: Take Nara"])
    assert listing(acm)[chat.id]["last"] == "Take Nara"


def test_a_call_on_a_branch_that_was_left_is_no_attempt(acm, chat):
    fork = chat.say("Gone.")
    chat.ask("Clear up")
    chat.call("bash", {"command": "rm plan.md"})
    left, chat.leaf = chat.leaf, fork
    chat.add("branch_summary", fromId=left, summary="The branch began to clear up")
    check_chat(acm, chat.id, "done", ["user: go", "assistant: Gone."])


def test_a_limit_on_a_branch_that_was_left_is_not_the_ending(acm, chat):
    fork = chat.say("Where to?")
    chat.ask("Visit Porto")
    left = chat.message("assistant", content=[], stopReason="error", errorMessage=QUOTA)
    chat.leaf = fork
    chat.add("branch_summary", fromId=left, summary="The branch explored Porto")
    assert ending(acm, chat.id) == "done"


def test_a_chat_of_the_first_version_has_no_tree(acm, chat):
    chat.say("Done.")
    head, *entries = map(json.loads, chat.path.read_bytes().splitlines())
    del head["version"]
    for entry in entries:
        del entry["id"], entry["parentId"]
    write(chat.path, jsonl([head, *entries]))
    check_chat(acm, chat.id, "done", ["user: go", "assistant: Done."])


def test_compaction_adds_a_summary_and_loses_nothing(acm, chat):
    kept = chat.say("Gone.")
    chat.add("compaction", summary="We went.", firstKeptEntryId=kept, tokensBefore=50000)
    chat.ask("Come back")
    chat.say("Back.")
    before = ["user: go", "assistant: Gone.", "summary: We went."]
    check_chat(acm, chat.id, "done", [*before, "user: Come back", "assistant: Back."])


def test_a_fork_is_a_chat_of_its_own(acm, project, chat):
    fork = PiChat(project, parentSession=str(chat.path))
    fork.ask("Take Nara")
    assert set(listing(acm)) == {chat.id, fork.id}
    assert events(acm, chat.id) == ["user: go"]


# What the user does


@pytest.mark.parametrize("words", ["", "for two nights"])
def test_a_skills_text_is_not_the_users(acm, chat, words):
    body = "References are relative to /skills/book.\n\nNever take a hostel."
    skill = f'<skill name="book" location="/skills/book/SKILL.md">\n{body}\n</skill>'
    chat.ask(f"{skill}\n\n{words}".strip())
    said = [one for one in events(acm, chat.id) if one.startswith("user: ")]
    assert said == ["user: go", f"user: /skill:book {words}".strip()]


def test_the_users_own_command_counts_unless_they_kept_it_from_the_model(acm, chat):
    usual = {"cancelled": False, "truncated": False}
    chat.message("bashExecution", command="make", output="boom", exitCode=2, **usual)
    private = {"command": "cat diary", "output": "Dear ibex", "excludeFromContext": True}
    chat.message("bashExecution", exitCode=0, **usual, **private)
    assert events(acm, chat.id) == ["user: go", "command: make\n(exit 2)\nboom"]
    assert acm.json("resume", chat.id)["failed"] == {"command": "make", "exit": 2, "output": "boom"}
    assert hits(acm, "ibex") == []


def test_the_last_name_is_the_title(acm, chat):
    chat.add("session_info", name="First try")
    chat.add("session_info", name='Trip to "京都"')
    chat.use("bash", {"command": "grep session_info log"}, "none")
    assert listing(acm)[chat.id]["title"] == 'Trip to "京都"'


@pytest.mark.parametrize(
    ("last", "ended"),
    [
        ({"stopReason": "aborted", "errorMessage": "Request was aborted"}, "interrupted"),
        ({"stopReason": "error", "errorMessage": QUOTA}, "limit"),
        ({"stopReason": "error", "errorMessage": "502: Bad gateway"}, "unfinished"),
        ({"stopReason": "length"}, "unfinished"),
    ],
)
def test_endings(acm, chat, last, ended):
    chat.message("assistant", content=[], **last)
    chat.add("model_change", provider="openai", modelId="gpt-4o")
    assert ending(acm, chat.id) == ended
    chat.ask("go on")
    chat.say("Done.")
    assert ending(acm, chat.id) == "done"


# Files


def test_a_damaged_line_costs_only_itself(acm, chat):
    chat.say("Where to?")
    chat.append(b'{"type":"message","id":"deadbeef","parentId":"\xff\n')
    chat.leaf = "deadbeef"
    chat.ask("Take Nara")
    chat.append(b'{"type":"message","id":"0a')
    said = [message["text"] for message in acm.json("resume", chat.id)["messages"]]
    assert said == ["go", "Where to?", "Take Nara"]


def test_a_file_with_a_damaged_first_line_is_reported_and_an_empty_one_is_not(acm, chat):
    write(chat.path.with_name("starting.jsonl"), "")
    write(chat.path.with_name("damaged.jsonl"), "not JSON\n")
    result = acm.json("chats")
    assert [one["chat"] for one in result["chats"]] == [chat.id]
    (problem,) = result["problems"]
    assert "damaged.jsonl" in problem


def test_the_first_line_says_whose_chat_it_is(acm, project, chat):
    (project / "docs").mkdir()
    below = PiChat(project / "docs")
    below.use("write", {"path": "a.md", "content": "x"}, "Successfully wrote to a.md")
    namesake = PiChat(make_repo(project.with_name("trip-docs")))
    assert namesake.path.parent == below.path.parent
    assert set(listing(acm)) == {chat.id, below.id}
    assert acm.json("resume", below.id)["files"] == ["docs/a.md"]


@pytest.mark.parametrize(
    ("variable", "place"),
    [("PI_CODING_AGENT_DIR", "sessions/--trip--"), ("PI_CODING_AGENT_SESSION_DIR", ".")],
)
def test_a_variable_moves_the_chats(acm, project, chat, tmp_path, variable, place):
    move(chat.path, tmp_path / place / chat.path.name)
    PiChat(project)
    assert list(listing(acm.using(env={variable: tmp_path}))) == [chat.id]


def test_the_setting_session_dir_moves_the_chats(acm, home, chat, tmp_path):
    move(chat.path, tmp_path / chat.path.name)
    write(home / ".pi/agent/settings.json", json.dumps({"sessionDir": str(tmp_path)}))
    assert list(listing(acm)) == [chat.id]


# The calling chat


def test_the_calling_chat_is_the_one_that_waits_for_this_very_call(connect, project, chat):
    server = connect("pi", env={"PI_SESSION_ID": "of-the-shell-that-started-pi"})
    PiChat(project).call("mcp__acm__context", {"full": False})
    PiChat(project).call("mcp__acm__chats", {"full": True})
    assert who(server) == ("pi", None)
    chat.call("mcp__acm__context", {"full": True})
    assert who(server) == ("pi", chat.id)


def test_a_chat_whose_call_has_been_answered_is_not_calling(connect, project, chat):
    PiChat(project).use("mcp__acm__context", {"full": True}, "{}")
    chat.call("mcp__acm__context", {"full": True})
    assert who(connect("pi")) == ("pi", chat.id)


def test_a_command_in_its_shell_is_that_chats(acm):
    shell = acm.using(env={"PI_CODING_AGENT": "true", "PI_SESSION_ID": CHAT})
    (held,) = shell.json("context", "--hold", "README.md")["held"]
    assert (held["agent"], held["chat"]) == ("pi", CHAT)


@pytest.mark.parametrize("name", ["pi", "copilot-cli", "pipedream", "openapi-client", "pi-hole"])
def test_a_client_is_pi_only_by_that_very_name(connect, name):
    server = connect(None, opened=False)
    server.caller = server.caller._replace(name=name)
    server.open()
    assert (who(server)[0] == "pi") == (name == "pi")
