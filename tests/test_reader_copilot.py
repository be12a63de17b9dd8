"""Copilot CLI's chats, and VS Code's, which are only counted."""

import json

import pytest

from support import samples
from support.reading import check_chat, copilot_chat, ending, events, jsonl, listing, move
from support.repos import write

CHATS = {
    "b14a852f-e86d-479d-a59a-fe203dc3e387": (
        "limit",
        [
            "user: Write packing.md for Zürich.\n@plan x Check weather | Write packing.md\n"
            "@shell echo 12°C\n"
            '@write packing.md Regenjacke ☔\n@call note_add {"text":"Pack for rain ☔"}\n'
            "@say packing.md is ready.",
            "command: echo 12°C\n12°C",
            "edit: packing.md",
            "assistant: packing.md is ready.",
            "user: Add a train list.\n@write trains.md IC 1\n@limit",
            "edit: trains.md",
            "plan: [x] Check weather\n[ ] Write packing.md",
        ],
    ),
    "318f8d3b-808e-4474-8d70-f4909fc2ead5": (
        "done",
        [
            "user: Plan a weekend in Zürich and 京都 🚆.\n"
            "@plan x Pick dates | Write plan.md | Book trains\n"
            "@shell ls -a\n@write plan.md Day 1: Zürich\n"
            '@call note_add {"text":"Budget is 500 €"}\n'
            "@say I wrote plan.md and noted the budget.",
            "command: ls -a\n.\n..\n.git",
            "edit: plan.md",
            "assistant: I wrote plan.md and noted the budget.",
            "user: Make it Kraków instead.\n"
            '@call edit {"path":"plan.md","old_str":"Zürich","new_str":"Kraków"}\n'
            "@say Day 1 is now Kraków.",
            "edit: plan.md",
            "assistant: Day 1 is now Kraków.",
            "command: echo typed-shell\ntyped-shell",
            "user: Keep the trains. What does @plan.md say?\n@say It says Day 1 is Kraków.",
            "assistant: It says Day 1 is Kraków.",
            "summary: ok",
            "user: What is left?\n@say Only the train booking is left.",
            "assistant: Only the train booking is left.",
            "plan: [x] Pick dates\n[ ] Write plan.md\n[ ] Book trains",
        ],
    ),
}
ASKED, ANSWERED = ("user.message", {"content": "go"}), ("assistant.message", {"content": "Done."})


def tool(name, arguments, **outcome):
    start = ("tool.execution_start", {"toolCallId": name, "toolName": name, "arguments": arguments})
    return start, (
        "tool.execution_complete",
        {"toolCallId": name, "success": "error" not in outcome, **outcome},
    )


@pytest.mark.parametrize("chat", CHATS)
def test_sample(acm, project, chat):
    samples.install(project, "copilot")
    check_chat(acm, chat, *CHATS[chat])


def test_samples_are_listed_newest_first_among_loose_files_and_empty_sessions(acm, project, home):
    samples.install(project, "copilot")
    for name in ("notes.txt", ".locks/x", "no-events/workspace.yaml"):
        write(home / ".copilot/session-state" / name, "x\n")
    copilot_chat(project)
    found = [(chat, one["ended"]) for chat, one in listing(acm).items()]
    assert found == [(chat, one[0]) for chat, one in CHATS.items()]


def test_copilot_home_moves_the_chats(acm, project, home, tmp_path):
    samples.install(project, "copilot")
    moved = acm.using(env={"COPILOT_HOME": move(home / ".copilot", tmp_path / "elsewhere")})
    copilot_chat(project, ASKED)
    assert list(listing(moved)) == list(CHATS)


def test_workspace_yaml_names_the_folder_when_the_first_line_does_not(acm, project, home):
    records = [{"type": kind, "data": data} for kind, data in [("session.start", {}), ASKED]]
    write(home / ".copilot/session-state/old/events.jsonl", jsonl(records))
    write(home / ".copilot/session-state/old/workspace.yaml", f"id: old\ncwd: {project}\n")
    assert list(listing(acm)) == ["old"]


@pytest.mark.parametrize(
    ("last", "ended"),
    [
        (ANSWERED, "done"),
        (
            ("assistant.message", {"content": "Looking.", "toolRequests": [{"name": "view"}]}),
            "unfinished",
        ),
        (("session.error", {"errorType": "quota", "message": "No more."}), "limit"),
        (("session.error", {"errorType": "rate_limit", "message": "No more."}), "limit"),
        (
            ("session.error", {"errorType": "query", "message": "Bad gateway", "statusCode": 502}),
            "unfinished",
        ),
        (("abort", {"reason": "user initiated"}), "interrupted"),
    ],
)
def test_endings(acm, project, last, ended):
    assert (
        ending(
            acm,
            copilot_chat(project, ASKED, last, ("session.shutdown", {"shutdownType": "routine"})),
        )
        == ended
    )


def test_injected_text_and_sub_agents_are_left_out(acm, project):
    chat = copilot_chat(
        project,
        ("system.message", {"content": "Be brief"}),
        ("user.message", {"content": "go", "transformedContent": "<reminder>x</reminder> go"}),
        ("user.message", {"content": "A skill's text", "source": "skill-pdf"}),
        ("user.message", {"content": "Keep going", "isAutopilotContinuation": True}),
        ("user.message", {"content": "A task"}, {"agentId": "a"}),
        ("assistant.message", {"content": "A report"}, {"agentId": "a"}),
    )
    check_chat(acm, chat, "unfinished", ["user: go"])


def test_only_edits_and_commands_that_happened_count(acm, project):
    chat = copilot_chat(
        project,
        ASKED,
        *tool("edit", {"path": "failed"}, error={"message": "No match", "code": "failure"}),
        *tool("bash", {"command": "rm x"}, error={"message": "Denied", "code": "denied"}),
        *tool("view", {"path": "read"}),
        *tool("apply_patch", "*** Begin Patch\n*** Add File: a\n+x\n*** End Patch"),
    )
    attempts = ["attempt: edit failed\nNo match", "attempt: rm x\nrefused"]
    check_chat(acm, chat, "unfinished", ["user: go", *attempts, "edit: a"])


def test_a_failed_command(acm, project):
    ran = tool(
        "bash", {"command": "make"}, shellExecution={"exitCode": 2}, result={"content": "boom"}
    )
    handoff = acm.json("resume", copilot_chat(project, ASKED, *ran))
    assert handoff["failed"] == {"command": "make", "exit": 2, "output": "boom"}


def test_its_shell_tool_on_windows(acm, project):
    ran = tool("powershell", {"command": "make"}, result={"content": "built"})
    refused = tool("powershell", {"command": "del x"}, error={"message": "No", "code": "denied"})
    actions = acm.json("resume", copilot_chat(project, ASKED, *ran, *refused))["actions"]
    assert actions[0]["command"] == "make"
    assert "del x" in str(actions[1])


def test_an_answer_to_the_question_tool_is_the_users(acm, project):
    asked = tool("ask_user", {"question": "Which city?"}, result={"content": "User selected: Nara"})
    assert events(acm, copilot_chat(project, ASKED, *asked)) == [
        "user: go",
        "assistant: Which city?",
        "user: Nara",
    ]


def test_a_rewind_shrinks_the_file_and_the_turn_is_abandoned(connect, project):
    server = connect("codex")
    chat = copilot_chat(
        project, ASKED, ANSWERED, ("user.message", {"content": "Visit Porto"}), ANSWERED
    )
    assert server.call("note_search", query="Porto")["hits"]
    copilot_chat(project, ASKED, ANSWERED, chat=chat)
    assert [message["text"] for message in server.call("read", id=chat)["messages"]] == [
        "go",
        "Done.",
    ]
    assert server.call("note_search", query="Porto")["hits"][0]["abandoned"]


@pytest.mark.parametrize("edition", ["Code", "Code - Insiders"])
def test_vs_codes_local_chats_are_named_as_unread_in_their_own_project_only(
    acm, project, home, tmp_path, edition
):
    workspace = home / ".config" / edition / "User/workspaceStorage/0f3a"
    write(workspace / "workspace.json", json.dumps({"folder": project.as_uri()}))
    assert not listing(acm)
    write(
        workspace / "chatSessions/a.jsonl",
        jsonl([{"kind": 0, "v": {"version": 3, "requests": []}}]),
    )
    (problem,) = acm.json("chats")["problems"]
    assert "VS Code" in problem
    assert not listing(acm.using(cwd=tmp_path))
