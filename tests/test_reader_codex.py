"""Codex's rollouts, in each of their layouts."""

import json
import time

import pytest

from support import samples
from support.chats import ENDINGS, CodexChat, LegacyCodexChat, new_id
from support.reading import check_chat, ending, events, jsonl, limits_first, listing, move
from support.repos import write
from support.scenes import amend_first_line

LAYOUTS = pytest.mark.parametrize("layout", [CodexChat, LegacyCodexChat])
RAIL = "01a2acca-5958-7be0-9549-61de08cf5cf8"
CHATS = {
    "01a2acca-86f8-7ff1-ba69-aa2c7bb20fe8": (
        "done",
        [
            "user: List what to eat in Kyoto.",
            "plan: [x] Check the budget\n[ ] Write food.md",
            "command: cat budget.md\nBudget: 900 €",
            "edit: food.md",
            "assistant: food.md starts with 湯豆腐.",
        ],
    ),
    RAIL: (
        "done",
        [
            "user: Which rail pass should we buy?",
            "assistant: The Kansai pass covers Kyoto and Nara.",
            "summary: Summary of the chat so far.",
            "user: How much is it?",
            "assistant: About 45 € each.",
            "user: Add a day in Nara.",
            "assistant: The Kansai pass still covers it.",
        ],
    ),
    "01a2acca-4fef-72f1-b922-177d9de2f3be": (
        "limit",
        ["user: Write a packing list for Kyoto in April.", "edit: packing.md"],
    ),
    "01a2acca-3b72-7f62-9290-8ec7717e5ccc": (
        "done",
        [
            "user: Plan a three-day trip to 京都 and keep it under budget. Café stops welcome ☕",
            "plan: [x] Read the budget\n[ ] Write plan.md\n[ ] Book the ryokan",
            "command: cat budget.md\nBudget: 900 €",
            "edit: plan.md",
            "call: notes.note_add text=Budget is 900 €\nSaved: Budget is 900 €",
            "assistant: I wrote plan.md with day 1 in 京都. Days 2 and 3 are still open.",
            "user: Add Arashiyama as day 2.",
            "edit: plan.md",
            "assistant: Day 2 is 嵐山. The ryokan is not booked yet.",
        ],
    ),
}


def turns(*words):
    return [{"user": word, "assistant": word.upper()} for word in words]


def exchanges(*words):
    return [line for word in words for line in (f"user: {word}", f"assistant: {word.upper()}")]


def branch(base, offset, *words, fork=False):
    """The file that a rewind or a fork starts."""
    chat = CodexChat(base.folder, turns(*words), id=None if fork else base.id, at=base.clock + 60)
    amend_first_line(
        chat, history_base={"thread_id": base.path.stem[-36:], "end_byte_offset": offset}
    )
    if not fork:
        chat.path = chat.path.rename(chat.path.with_name(f"{chat.path.stem}_{new_id()}.jsonl"))
    return chat


@pytest.mark.parametrize("chat", CHATS)
def test_sample(acm, project, chat):
    samples.install(project, "codex")
    check_chat(acm, chat, *CHATS[chat])


@pytest.mark.parametrize("stores", [["codex"], ["codex", "codex-index"]])
def test_samples_are_listed_once_each_limits_first_then_newest(acm, project, stores):
    samples.install(project, *stores)
    found = [
        (chat["chat"], chat["ended"], f"user: {chat['first']}") for chat in listing(acm).values()
    ]
    assert found == [(chat, CHATS[chat][0], CHATS[chat][1][0]) for chat in limits_first(CHATS)]


def test_codex_home_moves_the_chats(acm, project, home, tmp_path):
    samples.install(project, "codex")
    moved = acm.using(env={"CODEX_HOME": move(home / ".codex", tmp_path / "elsewhere")})
    CodexChat(project, turns("in the usual place"))
    assert list(listing(moved)) == limits_first(CHATS)


def test_archived_chats_read_and_still_serve_as_the_start_of_a_later_file(acm, project, home):
    samples.install(project, "codex")
    for path in list(home.glob(".codex/sessions/*/*/*/*.jsonl")):
        move(path, home / ".codex/archived_sessions" / path.name)
    assert list(listing(acm)) == limits_first(CHATS)
    assert events(acm, RAIL) == CHATS[RAIL][1]


def test_a_resumed_chat_in_an_old_folder_is_the_newest(acm, project):
    old = CodexChat(project, turns("old"), at=time.time() - 90 * 86400)
    CodexChat(project, turns("newer"))
    old.add([{"user": "again", "at": time.time() - 60}])
    assert list(listing(acm, "--limit", 1)) == [old.id]


def test_the_last_given_name_is_the_title(acm, project, home):
    chat = CodexChat(project, turns("go"))
    write(
        home / ".codex/session_index.jsonl",
        jsonl({"id": chat.id, "thread_name": name} for name in ("Old", "Rail")),
    )
    assert listing(acm)[chat.id]["title"] == "Rail"


@pytest.mark.parametrize("kind", ["guardian_review", "subagent"])
def test_reviewers_and_sub_agents_are_not_chats(acm, project, kind):
    chat = CodexChat(project, turns("mine"))
    theirs = CodexChat(project, turns("theirs"))
    amend_first_line(theirs, thread_source=kind, source={"subagent": {}}, session_id=chat.id)
    assert list(listing(acm)) == [chat.id]
    assert events(acm, chat.id) == exchanges("mine")


def test_rewinds_of_rewinds_keep_only_what_was_not_undone(acm, project):
    first = CodexChat(project, turns("one"))
    offset = first.path.stat().st_size
    first.add(turns("undone"))
    second = branch(first, offset, "two")
    offset = second.path.stat().st_size
    second.add(turns("also undone"), "limit")
    branch(second, offset, "three")
    assert [(chat["first"], chat["ended"]) for chat in listing(acm).values()] == [("one", "done")]
    assert events(acm, first.id) == exchanges("one", "two", "three")


def test_a_fork_is_a_chat_of_its_own_with_the_history_up_to_the_fork(acm, project):
    base = CodexChat(project, turns("one"))
    fork = branch(base, base.path.stat().st_size, "forked", fork=True)
    base.add(turns("later"))
    assert events(acm, fork.id) == exchanges("one", "forked")
    assert events(acm, base.id) == exchanges("one", "later")


def test_a_fork_whose_start_was_deleted_says_so(acm, project):
    base = CodexChat(project, turns("one"))
    fork = branch(base, base.path.stat().st_size, "forked", fork=True)
    base.path.unlink()
    notice, *rest = events(acm, fork.id)
    assert notice.startswith("summary: ")
    assert rest == exchanges("forked")


def test_files_that_name_each_other_as_their_start_still_read(acm, project):
    base = CodexChat(project, turns("one"))
    fork = branch(base, 10**6, "two", fork=True)
    amend_first_line(base, history_base={"thread_id": fork.id, "end_byte_offset": 10**6})
    assert events(acm, fork.id)[-4:] == exchanges("one", "two")


@pytest.mark.parametrize(("count", "kept"), [(0, "abc"), (1, "ab"), (2, "a"), (9, "")])
def test_undo_drops_that_many_turns(acm, project, count, kept):
    chat = LegacyCodexChat(project, turns(*"abc"))
    chat.append([chat.event("thread_rolled_back", num_turns=count)])
    chat.add(turns("z"))
    assert events(acm, chat.id) == exchanges(*kept, "z")


def ask(chat, question, answer):
    arguments = {"questions": [{"id": "q", "question": question}]}
    call = chat.response(
        "function_call", name="request_user_input", call_id="c", arguments=json.dumps(arguments)
    )
    output = json.dumps({"answers": {"q": {"answers": [answer]}}})
    chat.append([call, chat.response("function_call_output", call_id="c", output=output)])


@LAYOUTS
def test_an_answer_to_the_question_tool_is_the_users(acm, project, layout):
    chat = layout(project, [{"user": "Book it"}], "unfinished")
    ask(chat, "Which city?", "Nara")
    assert events(acm, chat.id) == ["user: Book it", "assistant: Which city?", "user: Nara"]


def test_undo_does_not_count_an_answer_as_a_turn(acm, project):
    chat = LegacyCodexChat(project, [*turns("a"), {"user": "Book it"}], "unfinished")
    ask(chat, "Which city?", "Nara")
    chat.append([chat.event("thread_rolled_back", num_turns=1)])
    assert events(acm, chat.id) == exchanges("a")


@LAYOUTS
@pytest.mark.parametrize("ended", ENDINGS)
def test_endings(acm, project, layout, ended):
    assert ending(acm, layout(project, turns("a", "b"), ended).id) == ended


def test_an_item_that_trails_the_end_of_a_turn_leaves_the_ending(acm, project):
    chat = CodexChat(project, turns("a"), "interrupted")
    chat.append(chat.run({"run": "sleep 9", "exit": 130}))
    assert ending(acm, chat.id) == "interrupted"


def test_an_old_turn_that_completes_with_no_message_is_not_done(acm, project):
    chat = LegacyCodexChat(project, [{"user": "a"}], "unfinished")
    chat.append([chat.event("task_complete", last_agent_message=None)])
    assert ending(acm, chat.id) in ("limit", "unfinished")


def test_an_error_that_is_no_limit_leaves_the_chat_unfinished(acm, project):
    chat = CodexChat(project, [{"user": "a"}], "unfinished")
    chat.append(
        [
            chat.event(
                "task_complete",
                error={"message": "stream disconnected", "codex_error_info": "other"},
            )
        ]
    )
    assert ending(acm, chat.id) == "unfinished"


@LAYOUTS
def test_injected_text_is_nobodys_and_the_ides_context_is_the_apps(acm, project, layout):
    chat = layout(
        project, [{"user": "# Context from my IDE\nOpen: a.py\n\n## My request for Codex:\nFix it"}]
    )
    injected = [
        ("user", "# AGENTS.md instructions for /x"),
        ("user", "<user_shell_command>ls</user_shell_command>"),
        ("user", "<hook_prompt>Go on</hook_prompt>"),
        ("developer", "Be brief"),
        ("assistant", "A summary"),
    ]
    chat.append(
        chat.response("message", role=role, content=[{"type": "input_text", "text": t}])
        for role, t in injected
    )
    chat.append([chat.item("HookPrompt", text="Go on"), chat.record("novel", {"message": "Hi"})])
    context = "summary (author the Codex app): # Context from my IDE\nOpen: a.py"
    assert events(acm, chat.id) == ["user: Fix it", context, "assistant: Done."]


@LAYOUTS
def test_a_message_that_starts_like_the_name_of_a_skipped_record_is_kept(acm, project, layout):
    words = [
        "reasoning effort should stay low",
        "token_count is off by one",
        "turn_context",
        "function_call_output",
    ]
    assert events(acm, layout(project, turns(*words)).id) == exchanges(*words)


@LAYOUTS
def test_failed_edits_are_left_out_and_failed_commands_keep_their_output(acm, project, layout):
    actions = [
        {"edit": "a.py"},
        {"edit": "b.py", "failed": True},
        {"run": "make", "output": "boom", "exit": 2},
    ]
    handoff = acm.json("resume", layout(project, [{"user": "go", "actions": actions}]).id)
    assert handoff["files"] == ["a.py"]
    assert handoff["failed"] == {"command": "make", "exit": 2, "output": "boom"}


def test_moves_and_deletions_are_edits_and_a_declined_command_did_not_run(acm, project):
    chat = CodexChat(project, [{"user": "go"}], "unfinished")
    changes = {
        f"{project}/a": {"type": "update", "move_path": f"{project}/b"},
        f"{project}/c": {"type": "delete"},
    }
    chat.append([chat.item("FileChange", changes=changes, status="completed")])
    chat.append(
        [
            chat.item(
                "CommandExecution",
                command=["/bin/bash", "-lc", "rm x"],
                status="declined",
                exit_code=-1,
            )
        ]
    )
    assert events(acm, chat.id) == [
        "user: go",
        "edit: a",
        "edit: b",
        "edit: c",
        "attempt: rm x\nrefused",
    ]


@pytest.mark.parametrize("success", [True, False])
def test_patch_apply_end_reports_an_edit_once(acm, project, success):
    chat = LegacyCodexChat(project, [{"user": "go"}], "unfinished")
    call, output = chat.edit({"edit": "a.py", "failed": not success})
    end = chat.event(
        "patch_apply_end", call_id=call["payload"]["call_id"], success=success, changes={"a.py": {}}
    )
    chat.append([call, end, output])
    assert events(acm, chat.id) == [
        "user: go",
        "edit: a.py" if success else "attempt: edit a.py\nfailed",
    ]


@pytest.mark.parametrize(
    "script",
    [
        "tools.update_plan({plan: [{step: 'Don\\'t stop', status: 'completed'},"
        " {step: `B`, status: 'pending'}]})",
        'tools.update_plan({plan:[{status:"completed",step:"Don\'t stop"},\n'
        '{status:"in_progress",step:"B"}]});',
    ],
)
def test_a_plan_is_found_in_javascript(acm, project, script):
    chat = CodexChat(project, [{"user": "go"}], "unfinished")
    chat.append([chat.response("custom_tool_call", call_id="c", name="exec", input=script)])
    assert events(acm, chat.id) == ["user: go", "plan: [x] Don't stop\n[ ] B"]


def test_an_encrypted_compaction_adds_nothing(acm, project):
    chat = CodexChat(project, turns("a"))
    history = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    ]
    chat.append([chat.record("compacted", {"message": "", "replacement_history": history})])
    chat.add(turns("b"))
    assert events(acm, chat.id) == exchanges("a", "b")


@LAYOUTS
def test_a_file_that_begins_at_a_compaction(acm, project, layout):
    chat = layout(project, [])
    write(chat.path, jsonl([chat.record("compacted", {"message": "Stock words.\nWe chose Nara."})]))
    chat.append([chat.record("turn_context", {"cwd": str(project)})])
    chat.add(turns("a"))
    check_chat(acm, chat.id, "done", ["summary: We chose Nara.", *exchanges("a")])


def test_the_oldest_files_have_no_envelope(acm, project, home):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    chat, context = (
        new_id(),
        f"<environment_context>\n  <cwd>{project}</cwd>\n</environment_context>",
    )
    records = [{"id": chat, "timestamp": "2025-08-01T10:00:00.000Z"}, {"record_type": "state"}]
    records += [message("user", context), message("user", "a"), message("assistant", "A")]
    write(
        home / f".codex/sessions/2025/08/01/rollout-2025-08-01T10-00-00-{chat}.jsonl",
        jsonl(records),
    )
    check_chat(acm, chat, "done", exchanges("a"))
