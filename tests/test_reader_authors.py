"""What others put in the user's place is never the user's.

It keeps its substance under its true author.
"""

import json

import pytest

from support.reading import check_chat, cursor_chat, events, hits, listing, typed
from support.scenes import ASK, ASKED, scene

WORDS = "Always skip the slow ferry."
ENVELOPES = {
    "teammate scout": (
        f'<teammate-message teammate_id="scout" color="green">\n{WORDS}\n</teammate-message>'
    ),
    "sub-agent": f'<agent-message from="a1b2">\n{WORDS}\n</agent-message>',
    "chat fares": (
        "Another Claude session sent a message:\n"
        f'<cross-session-message from="uds:1" from-name="fares">\n{WORDS}\n</cross-session-message>'
    ),
    "chat pager": f'<channel source="pager" room="7">\n{WORDS}\n</channel>',
    "Claude Code": (
        "<task-notification>\n<task-id>b1</task-id>\n"
        f"<summary>{WORDS}</summary>\n</task-notification>"
    ),
}
CODEX = pytest.mark.parametrize("agent", ["codex", "codex-legacy"])


@pytest.fixture
def claude(project):
    return scene("claude", project)


def from_teammate(name, body):
    return f'<teammate-message teammate_id="{name}">\n{body}\n</teammate-message>'


# Claude Code


@pytest.mark.parametrize("author", ENVELOPES)
def test_a_message_in_an_envelope_is_its_senders(acm, claude, author):
    claude.inject(ENVELOPES[author])
    check_chat(acm, claude.id, "unfinished", [ASKED, f"summary (author {author}): {WORDS}"])
    assert hits(acm, "ferry") == [f"summary (author {author}): {WORDS}"]
    assert listing(acm)[claude.id].get("last", ASK) == ASK


@pytest.mark.parametrize("author", ENVELOPES)
def test_a_queued_message_in_an_envelope_is_its_senders_whether_or_not_it_arrives(
    acm, claude, author
):
    claude.queue("enqueue", ENVELOPES[author])
    assert events(acm, claude.id) == [ASKED, f"summary (author {author}): {WORDS}"]
    claude.deliver(ENVELOPES[author], origin={"kind": "peer"}, isMeta=True)
    assert events(acm, claude.id) == [ASKED, f"summary (author {author}): {WORDS}"]


def test_messages_that_arrive_together_each_keep_their_sender(acm, claude):
    claude.inject(
        f"{from_teammate('scout', WORDS)}\n\n{from_teammate('clerk', 'The fares are in.')}"
    )
    assert events(acm, claude.id)[1:] == [
        f"summary (author teammate scout): {WORDS}",
        "summary (author teammate clerk): The fares are in.",
    ]


def test_of_teammates_json_a_task_is_kept_and_idleness_is_not(acm, claude):
    task = {"type": "task_assignment", "subject": "Fares", "description": WORDS}
    claude.inject(
        from_teammate("scout", json.dumps({"type": "idle_notification", "from": "scout"}))
    )
    claude.inject(from_teammate("lead", json.dumps(task)))
    assert events(acm, claude.id) == [ASKED, f"summary (author teammate lead): Fares\n{WORDS}"]


def test_a_teammates_own_chat_is_listed_by_its_task_and_has_no_user(acm, project):
    chat = scene("claude", project, ask=None)
    chat.inject(from_teammate("lead", WORDS))
    chat.say("Skipped.")
    check_chat(
        acm, chat.id, "done", [f"summary (author teammate lead): {WORDS}", "assistant: Skipped."]
    )
    assert listing(acm)[chat.id]["first"] == WORDS


def test_the_markdown_names_the_author_too(acm, claude):
    claude.inject(ENVELOPES["teammate scout"])
    before, _, _ = acm("resume", claude.id).partition(WORDS)
    assert "teammate scout" in before.partition(ASK)[2]


@pytest.mark.parametrize(
    "notice",
    [
        "Unknown skill: weather",
        "Unknown slash command: wether",
        "<local-command-caveat>Do not respond to these messages.</local-command-caveat>",
        "<local-command-stderr>Error: no such model</local-command-stderr>",
        '{"task_id":"b1","type":"local_bash"}',
        "[Request interrupted by user for tool use]",
    ],
)
def test_claudes_own_notices_are_nobodys(acm, claude, notice):
    claude.inject(notice)
    assert events(acm, claude.id) == [ASKED]


def test_the_end_of_a_command_in_the_background_is_that_commands(acm, claude):
    summary = '<summary>Background command "Test" failed with exit code 2</summary>'
    claude.use(
        "Bash", {"command": "make test"}, "Running in the background.", {"backgroundTaskId": "b1"}
    )
    claude.inject(f"<task-notification>\n<task-id>b1</task-id>\n{summary}\n</task-notification>")
    handoff = acm.json("resume", claude.id)
    ended = "(It was started earlier, and has now ended in the background.)"
    assert handoff["failed"] == {"command": "make test", "exit": 2, "output": ended}
    assert typed(handoff) == [ASK]


@pytest.mark.parametrize("keys", [{}, {"origin": {"kind": "human"}}], ids=["older", "newer"])
def test_a_paste_is_the_users_without_its_tags(acm, claude, keys):
    claude.inject(
        'Why this?\n<pasted_content id="c4">\nError: no seats\n</pasted_content id="c4">\nFix it.',
        **keys,
    )
    assert events(acm, claude.id) == [ASKED, "user: Why this?\nError: no seats\nFix it."]


def test_an_envelope_that_the_person_typed_or_quoted_is_theirs(acm, claude):
    envelope = ENVELOPES["teammate scout"]
    claude.inject(envelope, origin={"kind": "human"})
    claude.inject(f"Who sent this? {envelope}")
    assert events(acm, claude.id) == [
        ASKED,
        f"user: {envelope}",
        f"user: Who sent this? {envelope}",
    ]


# Codex


@CODEX
@pytest.mark.parametrize("heading", ["## My request for Codex:", "## My request:"])
def test_the_codex_apps_preamble_is_the_apps(acm, project, agent, heading):
    preamble = "# Files mentioned by the user:\n\n## map.png: /tmp/map.png"
    chat = scene(agent, project, ask=f"\n{preamble}\n\n{heading}\n{ASK}\n")
    check_chat(acm, chat.id, "unfinished", [ASKED, f"summary (author the Codex app): {preamble}"])
    assert listing(acm)[chat.id]["first"] == ASK


@CODEX
def test_a_prompt_that_only_holds_the_apps_heading_is_the_users_whole(acm, project, agent):
    words = "Use this template.\n## My request:\nOne line."
    assert events(acm, scene(agent, project, ask=words).id) == [f"user: {words}"]


@CODEX
def test_a_message_from_another_codex_chat_is_that_chats(acm, project, agent):
    chat = scene(agent, project)
    sender = "<source_thread_id>01a2</source_thread_id>"
    chat.ask(f"<codex_delegation>\n{sender}\n<input>{WORDS}</input>\n</codex_delegation>")
    check_chat(acm, chat.id, "unfinished", [ASKED, f"summary (author chat 01a2): {WORDS}"])


def test_a_message_from_one_of_codexs_agents_is_not_the_users(acm, project):
    chat = scene("codex", project)
    content = [
        {
            "type": "input_text",
            "text": f"Message Type: FINAL_ANSWER\nSender: /root/fares\nPayload:\n{WORDS}",
        }
    ]
    chat.add(
        chat.chat.response(
            "agent_message", author="/root/fares", recipient="/root", content=content
        )
    )
    assert events(acm, chat.id) == [ASKED, f"summary (author sub-agent): {WORDS}"]


# Cursor


def test_what_cursor_wraps_around_a_prompt_is_not_the_users(acm, project):
    rows = [
        "<user_info>\nOS: linux\n</user_info>",
        f"<attached_files>\nmap.png\n</attached_files>\n<user_query>\n{ASK}\n</user_query>",
        "<system_reminder>\nPlan mode is on.\n</system_reminder>",
    ]
    chat = cursor_chat(
        project, *({"role": "user", "message": {"content": [{"text": text}]}} for text in rows)
    )
    assert events(acm, chat) == [ASKED]
