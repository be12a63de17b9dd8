"""Gemini CLI's chats."""

import hashlib
import json

import pytest

from support import samples
from support.reading import check_chat, ending, events, gemini_chat, jsonl, listing, move
from support.repos import make_repo, write

CHATS = {
    "2359ee6a-d063-42f2-8bdf-567f89d40909": (
        "limit",
        [
            'user: New topic.\n@call note_add {"text":"after clear"}\n@say Second chat.',
            "assistant: Second chat.",
            "user: One more thing.\n@shell echo started\n@limit",
            "command: echo started\nstarted",
        ],
    ),
    "064d9b36-e5be-4b78-8c00-975220982a08": (
        "done",
        [
            "user: Plan a weekend in Zürich and 京都 🚆.\n"
            "@plan x Pick dates | Write plan.md | Book trains\n"
            "@shell ls -a\n@write plan.md Day 1: Zürich\n"
            '@call note_add {"text":"Budget is 500 €"}\n'
            "@say I wrote plan.md and noted the budget.",
            "plan: [x] Pick dates\n[ ] Write plan.md\n[ ] Book trains",
            "command: ls -a\n.  ..  .git",
            "edit: plan.md",
            "assistant: I wrote plan.md and noted the budget.",
            "user: Make it Kraków instead.\n"
            '@call replace {"file_path":"plan.md","instruction":"Change the city",'
            '"old_string":"Zürich","new_string":"Kraków"}\n@say Day 1 is now Kraków.',
            "edit: plan.md",
            "assistant: Day 1 is now Kraków.",
            "user: Keep the trains. What does @plan.md say?\n@say It says Day 1 is Kraków.",
            "assistant: It says Day 1 is Kraków.",
            "summary: Summary of the chat so far.",
            "user: What is left?\n@say Only the train booking is left.",
            "assistant: Only the train booking is left.",
        ],
        "summary: Its to-do list, not updated for 3 turns, still had:\n"
        "[ ] Write plan.md\n[ ] Book trains",
    ),
    "38b674ce-cef2-4a21-931c-db659c870995": (
        "unfinished",  # headless, the limit leaves no record
        [
            "user: Write packing.md for Zürich.\n@plan x Check weather | Write packing.md\n"
            "@shell echo 12°C\n"
            '@write packing.md Regenjacke ☔\n@call note_add {"text":"Pack for rain ☔"}\n'
            "@say packing.md is ready.",
            "plan: [x] Check weather\n[ ] Write packing.md",
            "command: echo 12°C\n12°C",
            "edit: packing.md",
            "assistant: packing.md is ready.",
            "user: Add a train list.\n@write trains.md IC 1\n@limit",
            "edit: trains.md",
        ],
    ),
}
QUOTA = {
    "type": "error",
    "content": "[API Error: You have exhausted your daily quota on this model.]",
}


def user(*texts, **keys):
    return {"type": "user", "content": [{"text": text} for text in texts], **keys}


def reply(content, *calls, **keys):
    return {"type": "gemini", "content": content, **({"toolCalls": calls} if calls else {}), **keys}


def call(name, args, status="success", output=""):
    result = [{"functionResponse": {"response": {"output": output}}}]
    return {"name": name, "args": args, "status": status, "result": result}


def compression(summary, copies, originals):
    thanks = reply([{"text": "Got it. Thanks for the additional context!"}])
    return [user(summary), thanks, *copies, {"$patch": {"removeIds": originals}}]


@pytest.mark.parametrize("chat", CHATS)
def test_sample(acm, project, chat):
    samples.install(project, "gemini")
    check_chat(acm, chat, *CHATS[chat])


def test_samples_are_listed_newest_first(acm, project):
    samples.install(project, "gemini")
    found = [(chat, one["ended"]) for chat, one in listing(acm).items()]
    assert found == [(chat, one[0]) for chat, one in CHATS.items()]


def test_gemini_cli_home_takes_the_place_of_the_home(acm, project, home, tmp_path):
    samples.install(project, "gemini")
    move(home / ".gemini", tmp_path / ".gemini")
    gemini_chat(project, user("in the usual place"))
    assert list(listing(acm.using(env={"GEMINI_CLI_HOME": tmp_path}))) == list(CHATS)


@pytest.mark.parametrize("missing", ["projects.json", "tmp/trip/.project_root"])
def test_either_record_of_the_folder_is_enough(acm, project, home, missing):
    samples.install(project, "gemini")
    (home / ".gemini" / missing).unlink()
    assert list(listing(acm)) == list(CHATS)


def test_the_slug_does_not_decide_the_project(acm, project, tmp_path):
    gemini_chat(make_repo(tmp_path / "trip"), user("theirs"), slug="trip")
    ours = gemini_chat(project, user("ours"), slug="trip-1")
    assert list(listing(acm)) == [ours]


def test_sub_agents_and_chats_with_no_prompt_are_not_chats(acm, project, home):
    chat = gemini_chat(project, user("go"))
    gemini_chat(project, user("<session_context>\nToday is Friday.</session_context>"))
    records = [{"sessionId": "sub", "kind": "subagent"}, user("A task", id="1")]
    write(home / f".gemini/tmp/trip/chats/{chat}/sub.jsonl", jsonl(records))
    assert list(listing(acm)) == [chat]


@pytest.mark.parametrize("time", ["08-59", "09-00-1", "09-01"])
def test_the_empty_file_that_a_resume_leaves_does_not_hide_its_chat(acm, project, home, time):
    chat = gemini_chat(project, user("go"), reply("Gone."))
    context = user('<session_context>\nA file named "gemini"</session_context>', id="1")
    records = [{"sessionId": chat, "kind": "main"}, context]
    name = f"session-2026-01-05T{time}-{chat[:8]}.jsonl"
    write(home / ".gemini/tmp/trip/chats" / name, jsonl(records))
    assert events(acm, chat) == ["user: go", "assistant: Gone."]


@pytest.mark.parametrize(
    ("last", "ended"),
    [
        ([reply("Done.")], "done"),
        ([reply("Looking.", call("read_file", {}))], "unfinished"),
        ([QUOTA], "limit"),
        ([QUOTA, {"$patch": {"removeIds": ["1"]}}], "limit"),
        ([{"type": "error", "content": "[API Error: fetch failed]"}], "unfinished"),
        (
            [
                reply("", call("replace", {}, "cancelled")),
                {"type": "info", "content": "Request cancelled."},
            ],
            "interrupted",
        ),
    ],
)
def test_endings(acm, project, last, ended):
    assert ending(acm, gemini_chat(project, user("go", id="1"), *last)) == ended


def test_injected_text_is_not_the_users(acm, project):
    glued = "<hook_context>Notes</hook_context>\n\none\u2028two"
    chat = gemini_chat(
        project,
        user(glued, displayContent=[{"text": glued}]),
        user(
            "Read @a.md",
            "\n--- Content from referenced files ---",
            "the body",
            "\n--- End of content ---",
        ),
        user("Please continue."),
        user("I ran the following shell command:\n```sh\nls\n```"),
        user("Please continue. But use tabs."),
    )
    assert events(acm, chat) == [
        "user: one\u2028two",
        "user: Read @a.md",
        "user: Please continue. But use tabs.",
    ]


def test_the_last_version_of_a_message_wins_and_thoughts_are_left_out(acm, project):
    final = reply([{"text": "Hm.", "thought": True}, {"text": "Whole."}], id="2")
    chat = gemini_chat(project, user("go"), reply("Wh", id="2"), final)
    check_chat(acm, chat, "done", ["user: go", "assistant: Whole."])


def test_set_messages_replaces_every_message(acm, project):
    chat = gemini_chat(
        project, user("old"), {"$set": {"messages": [user("new", id="1")]}}, reply("Done.")
    )
    assert events(acm, chat) == ["user: new", "assistant: Done."]


def test_only_edits_that_worked_count_from_the_folder_where_it_started(acm, project):
    (project / "web").mkdir()
    calls = [
        call("write_file", {"file_path": state}, state)
        for state in ("success", "error", "cancelled", "scheduled")
    ]
    chat = gemini_chat(project / "web", user("go"), reply("", *calls))
    assert acm.json("resume", chat)["files"] == ["web/success"]


def test_a_failed_command_and_a_cancelled_to_do(acm, project):
    output = (
        "<untrusted_context>\nOutput: boom\nExit Code: 2\n"
        "Process Group PGID: 7\n</untrusted_context>"
    )
    todos = [
        {"description": "A", "status": "in_progress"},
        {"description": "B", "status": "cancelled"},
    ]
    calls = (
        call("write_todos", {"todos": todos}),
        call("run_shell_command", {"command": "make"}, output=output),
    )
    handoff = acm.json("resume", gemini_chat(project, user("go"), reply("", *calls)))
    assert handoff["plan"] == [{"text": "A", "done": False}]
    assert handoff["failed"] == {"command": "make", "exit": 2, "output": "boom\nExit Code: 2"}


def test_two_compressions_lose_nothing_and_repeat_nothing(acm, project):
    chat = gemini_chat(
        project,
        *[user("a", id="1"), reply("A", id="2")],
        *compression("<state_snapshot>one", [user("a"), reply("A")], ["1", "2"]),
        *[user("b", id="3"), reply("B", id="4")],
        *compression("<state_snapshot>two", [user("b"), reply("B")], ["3", "4"]),
    )
    first, second = (f"summary: <state_snapshot>{word}" for word in ("one", "two"))
    check_chat(
        acm, chat, "done", ["user: a", "assistant: A", first, "user: b", "assistant: B", second]
    )


def test_a_rewind_to_a_turn_that_a_compression_copied_drops_what_came_after(acm, project):
    chat = gemini_chat(
        project,
        *[user("a", id="1"), reply("A", id="2")],
        *compression("<state_snapshot>one", [user("a", id="copy"), reply("A")], ["1", "2"]),
        *[user("undone"), reply("Undone."), {"$rewindTo": "copy"}, user("b")],
    )
    assert [event for event in events(acm, chat) if "ndone" in event or event == "user: b"] == [
        "user: b"
    ]


def test_the_older_single_object_under_the_hash_of_the_folder(acm, project, home):
    messages = [{"id": "1", "type": "user", "content": "go"}, reply("Done.", id="2")]
    digest = hashlib.sha256(bytes(project)).hexdigest()
    path = f".gemini/tmp/{digest}/chats/session-2025-09-01T10-00-old.json"
    write(home / path, json.dumps({"sessionId": "old", "messages": messages}, indent=2))
    check_chat(acm, "old", "done", ["user: go", "assistant: Done."])


def test_an_older_single_object_that_is_cut_short_is_named(acm, project, home):
    chat = gemini_chat(project, user("go"))
    whole = json.dumps(
        {"sessionId": "old", "messages": [user("Plan it", id="1"), reply("Done.", id="2")]},
        indent=2,
    )
    path = write(home / ".gemini/tmp/trip/chats/session-2025-09-01T10-00-old.json", whole[:-20])
    result = acm.json("chats")
    assert [one["chat"] for one in result["chats"]] == [chat]
    assert [path.name in problem for problem in result["problems"]] == [True]
