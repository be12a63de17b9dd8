"""Claude Code's transcripts."""

import os
import time

import pytest

from support import samples
from support.chats import ENDINGS, ClaudeChat, new_id
from support.reading import check_chat, ending, events, limits_first, listing, move
from support.repos import make_repo, write

HOTEL, KYOTO = "83ffa71d-456e-4219-baeb-940065070354", "0b6f3b29-86fc-4571-9c31-c8d99b38abb9"
CHATS = {
    "17ce659c-7135-43f6-86d1-11b1f514e602": (
        "done",
        [
            "user: Clean up the old photos.",
            "assistant (to sub-agent): Find old photos: Locate the photo folders",
            "summary (author sub-agent): They are one folder up.",
            "attempt: rm -rf ../RISKY-old-photos\n"
            "did not go through: Permission for this action was denied by the "
            "Claude Code auto mode classifier. Reason: Marked as risky. [elided]",
            "assistant: Deleting ../RISKY-old-photos was blocked. It needs your approval.",
        ],
    ),
    HOTEL: (
        "done",
        [
            "user: List hotels near the station.",
            "assistant: Two options: Hotel Granvia and Piece Hostel.",
            "user: Go with the hostel.",
            "assistant: Noted: Piece Hostel.",
            "user: Check train times.",
            'command: python3 -c "import time; time.sleep(6)"',
            "user: Use the JR line only.",
            "assistant: The first JR train leaves at 06:14.",
            "user: Compare every fare.",
            "command: ls",
            "assistant: The folder is empty.",
            "summary: The user is choosing a hotel in Kyoto and went with Piece Hostel. "
            "The first train leaves at 06:14. Comparing fares was interrupted. "
            "Nothing is booked.\n\n[elided]",
            "user: What is left?",
            "assistant: Only the booking is left.",
        ],
    ),
    "7c1f3a52-9d04-4e6b-8a37-2b5e6f0c91d4": (
        "limit",
        [
            "user: Write packing.md for the trip.",
            "edit: packing.md",
            "assistant: packing.md is written.",
            "user: Now add a rain plan.",
            "edit: rain.md",
        ],
    ),
    KYOTO: (
        "done",
        [
            "user: Plan a 3-day trip to Kyōto (京都) and keep a to-do list.",
            "plan: [x] Check the budget\n[ ] Write plan.md\n[ ] Book the 旅館",
            "assistant: I'll check the budget first.",
            "command: cat budget.txt\n¥90,000",
            "edit: plan.md",
            "assistant: I wrote plan.md: three days within ¥90,000. The 旅館 is not booked yet.",
            "user: Swap Nara for Uji, and remember that.",
            "edit: plan.md",
            "assistant: Day 3 is now Uji, and I saved the decision.",
        ],
    ),
}
ASKED = "user: Plan it"


@pytest.fixture
def chat(project):
    """A chat whose first turn is still open."""
    return ClaudeChat(project, [{"user": "Plan it"}], "unfinished")


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("name", CHATS)
def test_sample(acm, project, name):
    samples.install(project, "claude")
    check_chat(acm, name, *CHATS[name])


def test_samples_are_listed_limits_first_then_newest_and_without_the_sub_agent(acm, project):
    samples.install(project, "claude")
    found = [
        (chat["chat"], chat["ended"], f"user: {chat['first']}") for chat in listing(acm).values()
    ]
    assert found == [(chat, CHATS[chat][0], CHATS[chat][1][0]) for chat in limits_first(CHATS)]


def test_the_title_is_the_given_one_or_else_the_generated_one(acm, project):
    samples.install(project, "claude")
    titles = {chat: entry["title"] for chat, entry in listing(acm).items() if "title" in entry}
    assert titles == {HOTEL: "Hotel hunt", KYOTO: "Three days in Kyōto"}


def test_claude_config_dir_moves_the_chats(acm, project, home, tmp_path):
    samples.install(project, "claude")
    moved = acm.using(env={"CLAUDE_CONFIG_DIR": move(home / ".claude", tmp_path / "elsewhere")})
    ClaudeChat(project, [{"user": "in the usual place"}])
    assert list(listing(moved)) == limits_first(CHATS)


@pytest.mark.parametrize("name", ["my.app_v2 x", "旅行 🚆", "l" * 220])
def test_folders_with_odd_or_long_names(acm, tmp_path, home, name):
    folder = make_repo(tmp_path / name)
    chat = ClaudeChat(tmp_path, [{"user": "here"}])
    slug = samples.claude_slug(folder)
    path = (
        home
        / ".claude/projects"
        / (slug if len(slug) <= 200 else f"{slug[:200]}-1x2y3z")
        / chat.path.name
    )
    write(path, chat.path.read_bytes().replace(bytes(tmp_path), bytes(folder)))
    chat.path.unlink()
    assert list(listing(acm.using(cwd=folder))) == [chat.id]


def test_the_first_cwd_decides_the_project(acm, project, tmp_path, chat):
    chat.folder = make_repo(tmp_path / "other")
    chat.add([{"user": "after cd"}])
    assert listing(acm)[chat.id]["folder"] == str(project)
    assert not listing(acm.using(cwd=chat.folder))


def test_a_chat_is_dated_by_its_last_message_and_not_by_its_file(acm, project):
    old, new = (
        ClaudeChat(project, [{"user": "a"}], at=1_700_000_000),
        ClaudeChat(project, [{"user": "b"}]),
    )
    os.utime(old.path, (time.time(), time.time()))
    assert list(listing(acm, "--limit", 1)) == [new.id]
    assert listing(acm)[old.id]["updated"] == "2023-11-14T22:13:20Z"


@pytest.mark.parametrize("ended", ENDINGS)
def test_endings(acm, project, ended):
    assert (
        ending(acm, ClaudeChat(project, [{"user": "a"}, {"user": "b", "assistant": "B"}], ended).id)
        == ended
    )


@pytest.mark.parametrize(
    ("words", "keys", "ended"),
    [
        ("Claude AI usage limit reached|1760000000", {"isApiErrorMessage": True}, "limit"),
        ("You've hit your limit · resets 3pm", {"isApiErrorMessage": True}, "limit"),
        ("You've hit your session limit · resets 3pm", {}, "limit"),
        (
            "API Error: Request rejected (429)",
            {"isApiErrorMessage": True, "error": "rate_limit"},
            "limit",
        ),
        ("API Error: 500", {"isApiErrorMessage": True, "error": "server_error"}, "unfinished"),
        ("No response requested.", {}, "unfinished"),
    ],
)
def test_synthetic_replies_can_end_a_chat_but_are_never_messages(acm, chat, words, keys, ended):
    message = {
        "model": "<synthetic>",
        "role": "assistant",
        "stop_reason": "stop_sequence",
        "content": [text(words)],
    }
    chat.append([chat.record({"type": "assistant"}, message=message, **keys)])
    check_chat(acm, chat.id, ended, [ASKED])


def test_talk_of_a_limit_is_not_a_limit(acm, project):
    chat = ClaudeChat(
        project, [{"user": "Why?", "assistant": "You've hit your usage limit, says the log."}]
    )
    assert ending(acm, chat.id) == "done"


def test_injected_text_is_not_the_users(acm, chat):
    tags = [
        "command-name",
        "command-message",
        "local-command-stdout",
        "bash-input",
        "bash-stdout",
        "task-notification",
    ]
    chat.append(chat.user(f"<{tag}>x</{tag}>") for tag in tags)
    chat.append(
        [chat.user("Hook feedback", isMeta=True), chat.user("From a peer", origin={"kind": "peer"})]
    )
    queued = {
        "type": "queued_command",
        "prompt": "From a task",
        "origin": {"kind": "task-notification"},
    }
    chat.append([chat.record({"type": "attachment", "attachment": queued})])
    chat.append(
        [
            {"type": "queue-operation", "content": "Plan it"},
            {"type": "api-request", "message": {"content": "x"}},
        ]
    )
    assert events(acm, chat.id) == [
        ASKED,
        "command: x\nx",
        "summary (author peer): From a peer",
        "summary (author task-notification): From a task",
    ]


def test_what_the_person_typed_stays_whatever_it_looks_like(acm, chat):
    typed = ["<div> is misaligned", "<task-notification> shows up twice, why?", "one\u2028two"]
    chat.append(chat.user(words, origin={"kind": "human"}) for words in typed)
    chat.append(
        [
            chat.user(
                [text("<ide_opened_file>a.py</ide_opened_file>"), text("Fix it"), {"type": "image"}]
            )
        ]
    )
    command = "<command-message>fix</command-message>\n<command-name>/fix</command-name>\n"
    chat.append([chat.user(command + "<command-args>the login page</command-args>")])
    assert events(acm, chat.id) == [
        ASKED,
        *(f"user: {one}" for one in [*typed, "Fix it", "/fix the login page"]),
    ]


def test_an_answer_to_the_question_tool_is_the_users(acm, chat):
    chat.append(chat.tool("AskUserQuestion", {}, "Answered", {"answers": {"Which city?": "Nara"}}))
    assert events(acm, chat.id) == [ASKED, "assistant: Which city?", "user: Nara"]


def test_a_rewind_takes_back_the_turns_edits_plan_and_ending(acm, project):
    chat = ClaudeChat(project, [{"user": "a", "assistant": "A"}])
    kept = chat.leaf
    chat.add([{"user": "b", "actions": [{"edit": "b.py"}, {"plan": [["B", "pending"]]}]}], "limit")
    chat.leaf = kept
    chat.add([{"user": "c", "assistant": "C"}])
    check_chat(acm, chat.id, "done", ["user: a", "assistant: A", "user: c", "assistant: C"])


def test_a_rewind_to_before_the_first_prompt(acm, chat):
    chat.leaf = None
    chat.add([{"user": "Start over"}])
    assert events(acm, chat.id) == ["user: Start over", "assistant: Done."]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_parallel_calls_all_count_whichever_finishes_last(acm, chat, order):
    tools = [chat.edit({"edit": name}) for name in ("a.py", "b.py")]
    calls = [next(tool) for tool in tools]
    calls[1]["message"]["id"] = calls[0]["message"]["id"]
    chat.append(calls)
    for index in order:
        chat.leaf = calls[index]["uuid"]
        chat.append(tools[index])
    chat.append([chat.assistant(text("Both."), "end_turn")])
    assert events(acm, chat.id) == [
        ASKED,
        *(f"edit: {'ab'[index]}.py" for index in order),
        "assistant: Both.",
    ]


def test_only_edits_that_worked_count(acm, project, chat):
    chat.append([*chat.edit({"edit": "a.py"}), *chat.edit({"edit": "b.py", "failed": True})])
    chat.append(chat.tool("NotebookEdit", {"notebook_path": f"{project}/c.ipynb"}, "Updated", {}))
    chat.append(chat.tool("Read", {"file_path": f"{project}/d.py"}, "text", {}))
    chat.append([next(chat.edit({"edit": "never-answered.py"}))])
    expected = [
        ASKED,
        "edit: a.py",
        "attempt: edit b.py\ndid not go through: String to replace not found.",
        "edit: c.ipynb",
        "attempt: edit never-answered.py\nstarted, but no result was recorded",
    ]
    check_chat(acm, chat.id, "unfinished", expected)


def test_tasks_are_followed_through_changes_and_deletions(acm, project):
    plans = [
        [["A", "pending"], ["B", "pending"], ["C", "pending"]],
        [["A", "completed"], ["C", "in_progress"]],
    ]
    chat = ClaudeChat(project, [{"user": "go", "actions": [{"plan": plan}]} for plan in plans])
    assert acm.json("resume", chat.id)["plan"] == [
        {"text": "A", "done": True},
        {"text": "C", "done": False},
    ]


def test_the_older_to_do_tool(acm, chat):
    todos = [{"content": "A", "status": "completed"}, {"content": "B", "status": "in_progress"}]
    chat.append(chat.tool("TodoWrite", {"todos": todos}, "Updated", {}))
    check_chat(acm, chat.id, "unfinished", [ASKED, "plan: [x] A\n[ ] B"])


def test_older_sub_agents_beside_and_inside_the_chat_are_left_out(acm, chat):
    write(chat.path.with_name("agent-a1b2.jsonl"), chat.path.read_bytes())
    write(chat.path.with_name("sessions-index.json"), "{}")
    chat.append([{"type": "summary", "summary": "A title", "leafUuid": chat.leaf}])
    chat.append([chat.user("Find the photos") | {"isSidechain": True, "parentUuid": None}])
    assert list(listing(acm)) == [chat.id]
    assert events(acm, chat.id) == [ASKED]


def test_a_fork_is_named_by_its_file(acm, chat):
    fork = write(chat.path.with_stem(new_id()), chat.path.read_bytes())
    assert listing(acm).keys() == {chat.id, fork.stem}


def test_files_with_no_message_are_neither_chats_nor_problems(acm, project):
    ClaudeChat(project, [])
    cleared = ClaudeChat(project, [])
    cleared.append(
        [
            cleared.user(
                "<command-name>/clear</command-name>\n<command-message>clear</command-message>"
            )
        ]
    )
    write(cleared.path.with_stem(new_id()), "")
    assert not listing(acm)


def test_a_chat_whose_first_message_is_not_on_disk_yet_is_no_problem(acm, project):
    chat = ClaudeChat(project, [])
    chat.path.write_text(
        f'{{"type":"api-request-route","provider":"firstParty","sessionId":"{chat.id}"}}\n'
    )
    assert acm.json("chats") == {}
