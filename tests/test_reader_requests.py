"""The user's requests that are not plain prompts: those typed mid-turn or given by command."""

import pytest

from support.reading import check_chat, events, hits, listing, typed
from support.scenes import ASK, ASKED, scene

WORDS = "Keep the ferry tickets."
GOAL = "Get every booking confirmed."


@pytest.fixture
def claude(project):
    return scene("claude", project)


def slash(name, arguments=None):
    tags = f"<command-message>{name}</command-message>\n<command-name>/{name}</command-name>"
    return tags if arguments is None else f"{tags}\n<command-args>{arguments}</command-args>"


def built_in(name, arguments=""):
    tags = f"<command-name>/{name}</command-name>\n<command-message>{name}</command-message>"
    return f"{tags}\n<command-args>{arguments}</command-args>"


# Typed in the middle of a turn


@pytest.mark.parametrize("named", [WORDS, None], ids=["removal names it", "removal is bare"])
def test_a_message_that_only_the_queue_records_is_the_users(acm, claude, named):
    claude.queue("enqueue", WORDS)
    claude.edit("a.md")
    claude.queue("remove", named)
    claude.say("Kept.")
    check_chat(acm, claude.id, "done", [ASKED, f"user: {WORDS}", "edit: a.md", "assistant: Kept."])
    assert hits(acm, "ferry") == [f"user: {WORDS}"]


def test_a_message_that_is_still_queued_when_the_chat_stops_is_handed_on(acm, claude):
    claude.queue("enqueue", WORDS)
    claude.add(claude.chat.limit())
    check_chat(acm, claude.id, "limit", [ASKED, f"user: {WORDS}"])


def test_a_queued_message_that_arrives_in_the_same_turn_is_there_once(acm, claude):
    claude.queue("enqueue", WORDS)
    claude.edit("a.md")
    claude.queue("remove")
    claude.deliver(WORDS)
    assert events(acm, claude.id) == [ASKED, "edit: a.md", f"user: {WORDS}"]


def test_a_queued_message_that_opens_the_next_turn_is_there_once(acm, claude):
    claude.queue("enqueue", WORDS)
    claude.say("Arranged.")
    claude.queue("dequeue")
    claude.ask(WORDS)
    assert events(acm, claude.id) == [ASKED, "assistant: Arranged.", f"user: {WORDS}"]


def test_queued_messages_that_are_sent_as_one_are_there_once(acm, claude):
    claude.queue("enqueue", WORDS)
    claude.queue("enqueue", "And the map.")
    claude.ask(f"{WORDS}\nAnd the map.")
    assert events(acm, claude.id) == [ASKED, f"user: {WORDS}\nAnd the map."]


def test_a_queued_message_that_was_taken_back_was_never_said(acm, claude):
    claude.queue("enqueue", WORDS)
    claude.queue("popAll", WORDS)
    assert events(acm, claude.id) == [ASKED]


def test_a_queued_message_stays_when_a_later_prompt_only_mentions_its_words(acm, claude):
    claude.queue("enqueue", "stop")
    claude.queue("remove")
    claude.say("Stopped.")
    claude.ask("Find the bus stop")
    assert typed(acm.json("resume", claude.id)) == [ASK, "stop", "Find the bus stop"]


def test_a_queued_message_stays_when_the_user_says_the_same_turns_later(acm, claude):
    claude.queue("enqueue", "Commit it.")
    claude.queue("remove")
    claude.say("Committed.")
    claude.ask("Add a hotel.")
    claude.say("Added.")
    claude.ask("Commit it.")
    assert typed(acm.json("resume", claude.id)) == [ASK, "Commit it.", "Add a hotel.", "Commit it."]


def test_the_same_words_queued_in_two_turns_were_said_twice(acm, claude):
    claude.queue("enqueue", "Commit it.")
    claude.queue("remove")
    claude.say("Committed.")
    claude.ask("Add a hotel.")
    claude.queue("enqueue", "Commit it.")
    claude.queue("remove")
    assert typed(acm.json("resume", claude.id)) == [ASK, "Commit it.", "Add a hotel.", "Commit it."]


def test_a_queued_command_for_claude_itself_is_no_message(acm, claude):
    claude.queue("enqueue", "/compact")
    claude.queue("enqueue", "/tmp/tickets.pdf has the times.")
    assert events(acm, claude.id) == [ASKED, "user: /tmp/tickets.pdf has the times."]


def test_words_that_steer_gemini_are_the_users_without_their_wrapper(acm, project):
    chat = scene("gemini", project)
    chat.ask(
        f"User steering update:\n<user_input>\n{WORDS}\n</user_input>\nWeigh this against the plan."
    )
    assert events(acm, chat.id) == [ASKED, f"user: {WORDS}"]


# Goals


@pytest.mark.parametrize("agent", ["codex", "codex-legacy"])
def test_a_chat_that_began_with_a_goal_is_listed_found_and_handed_on_by_it(acm, project, agent):
    chat = scene(agent, project, ask=None)
    chat.set_goal(GOAL)
    chat.set_goal(GOAL, used=900, turnId="t1")
    chat.say("Halfway there.")
    chat.set_goal(GOAL, used=1800)
    check_chat(acm, chat.id, "done", [f"user: {GOAL}", "assistant: Halfway there."])
    assert listing(acm)[chat.id]["first"] == GOAL
    assert hits(acm, "booking") == [f"user: {GOAL}"]


def test_a_changed_goal_is_a_new_request(acm, project):
    chat = scene("codex", project, ask=None)
    chat.set_goal(GOAL)
    chat.set_goal("Confirm only the hotel.", used=900)
    assert events(acm, chat.id) == [f"user: {GOAL}", "user: Confirm only the hotel."]


def test_a_goal_that_the_model_set_itself_is_not_the_users(acm, project):
    chat = scene("codex", project)
    chat.set_goal(GOAL, turnId="t1")
    chat.set_goal(GOAL, used=900)
    assert events(acm, chat.id) == [ASKED]


def test_a_goal_given_to_claude_is_the_users(acm, claude):
    claude.inject(built_in("goal", GOAL))
    claude.inject(f"<local-command-stdout>Goal set: {GOAL}</local-command-stdout>")
    assert events(acm, claude.id) == [ASKED, f"user: /goal {GOAL}"]


# Skills and commands


@pytest.mark.parametrize("arguments", [None, ""], ids=["no tag", "empty tag"])
def test_a_skill_without_arguments_is_the_users_request(acm, project, arguments):
    chat = scene("claude", project, ask=None)
    chat.inject(slash("check-fares", arguments))
    chat.inject(
        [{"type": "text", "text": "Base directory for this skill: /skills/check-fares"}],
        isMeta=True,
    )
    chat.say("The fares are right.")
    check_chat(acm, chat.id, "done", ["user: /check-fares", "assistant: The fares are right."])
    assert listing(acm)[chat.id]["first"] == "/check-fares"


def test_a_skill_in_opencode_is_the_users_request_but_its_text_is_not(acm, project):
    text = (
        "Compare each fare.\n\nBase directory for this skill: /skills/check-fares\n"
        "Paths are relative to it."
    )
    chat = scene("opencode", project, ask=text)
    assert events(acm, chat.id) == ["user: /check-fares", f"summary (author the skill): {text}"]


@pytest.mark.parametrize(
    ("name", "arguments"), [("model", "opus"), ("compact", "keep the fares"), ("clear", "")]
)
def test_a_command_that_only_works_claude_itself_is_no_request(acm, claude, name, arguments):
    claude.inject(built_in(name, arguments))
    assert events(acm, claude.id) == [ASKED]


def test_a_command_that_claude_answered_without_the_model_is_no_request(acm, claude):
    claude.say("Arranged.")
    claude.inject(built_in("theme", "dark"))
    claude.inject("<local-command-stdout>Theme set to dark</local-command-stdout>")
    check_chat(acm, claude.id, "done", [ASKED, "assistant: Arranged."])


def test_a_review_that_codex_was_asked_for_is_the_users_request(acm, project):
    paginated, legacy = scene("codex", project), scene("codex-legacy", project)
    paginated.add(paginated.chat.item("EnteredReviewMode", user_facing_hint="current changes"))
    legacy.add(legacy.chat.event("entered_review_mode", user_facing_hint="current changes"))
    assert events(acm, paginated.id) == [ASKED, "user: /review current changes"]
    assert events(acm, legacy.id) == [ASKED, "user: /review current changes"]


def test_a_slash_command_that_was_answered_outlasts_a_later_ones_output(acm, project):
    claude = scene("claude", project)
    claude.inject("<command-name>/review</command-name><command-message>review</command-message>")
    claude.say("It looks sound.")
    claude.inject("<command-name>/model</command-name><command-message>model</command-message>")
    claude.inject("<local-command-stdout>Set the model</local-command-stdout>")
    assert events(acm, claude.id) == [ASKED, "user: /review", "assistant: It looks sound."]
