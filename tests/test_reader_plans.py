"""A plan that an agent put to the user is part of the chat, with what the user made of it."""

import pytest

from support.reading import check_chat, events, hits, listing, typed
from support.repos import write
from support.scenes import ASK, ASKED, scene

PLAN = "# Kyoto\n1. Take the morning train\n2. Walk to Gion"
OTHER_PLAN = "# Kyoto\n1. Take the night bus"
WORDS = "Leave a day for Nara."
APPROVED = f"assistant (proposal approved): {PLAN}"
REFUSED = f"assistant (proposal refused): {PLAN}"
RECORD_VERDICTS = ["claude", "claude-older", "copilot", "gemini", "opencode"]


@pytest.mark.parametrize("agent", RECORD_VERDICTS)
def test_an_approved_plan_is_handed_on_and_found_and_its_draft_is_no_edit(acm, project, agent):
    chat = scene(agent, project)
    chat.propose(PLAN, approved=True)
    chat.edit("train.md")
    check_chat(acm, chat.id, "unfinished", [ASKED, APPROVED, "edit: train.md"])
    assert hits(acm, "Gion") == [APPROVED]


@pytest.mark.parametrize("agent", RECORD_VERDICTS)
def test_a_refused_plan_is_marked_so(acm, project, agent):
    chat = scene(agent, project)
    chat.propose(PLAN, approved=False)
    check_chat(acm, chat.id, "unfinished", [ASKED, REFUSED])


@pytest.mark.parametrize("agent", ["claude", "claude-older", "copilot", "gemini"])
def test_words_that_refuse_a_plan_are_the_users(acm, project, agent):
    chat = scene(agent, project)
    chat.propose(PLAN, approved=False, words=WORDS)
    check_chat(acm, chat.id, "unfinished", [ASKED, REFUSED, f"user: {WORDS}"])
    assert hits(acm, "Nara") == [f"user: {WORDS}"]


@pytest.mark.parametrize("agent", RECORD_VERDICTS)
def test_each_version_of_a_plan_has_its_own_verdict(acm, project, agent):
    chat = scene(agent, project)
    chat.propose(OTHER_PLAN, approved=False)
    chat.propose(PLAN, approved=True)
    assert events(acm, chat.id) == [ASKED, f"assistant (proposal refused): {OTHER_PLAN}", APPROVED]


@pytest.mark.parametrize("agent", ["gemini", "opencode"])
def test_a_plan_is_given_as_its_draft_stood_after_the_last_change(acm, project, agent):
    chat = scene(agent, project)
    chat.propose(OTHER_PLAN, approved=False)
    chat.revise("night bus", "morning train\n2. Walk to Gion")
    chat.decide(approved=True)
    assert events(acm, chat.id)[2:] == [APPROVED]


@pytest.mark.parametrize("agent", ["claude", "codex", "copilot", "cursor", "gemini", "opencode"])
def test_a_projects_own_file_of_plans_is_an_edit(acm, project, agent):
    chat = scene(agent, project)
    chat.edit("docs/plans/plan.md")
    assert acm.json("resume", chat.id)["files"] == ["docs/plans/plan.md"]


def test_a_plan_that_the_user_edited_in_claude_is_given_as_edited(acm, project):
    chat = scene("claude", project)
    chat.use("ExitPlanMode", {"plan": OTHER_PLAN}, "User has approved your plan.", {"plan": PLAN})
    assert events(acm, chat.id) == [ASKED, APPROVED]


def test_a_plan_that_still_awaits_its_verdict_is_only_offered(acm, project):
    chat = scene("claude", project)
    chat.add(next(chat.chat.tool("ExitPlanMode", {"plan": PLAN}, "", {})))
    check_chat(acm, chat.id, "unfinished", [ASKED, f"assistant (proposal offered): {PLAN}"])


# "Implement the plan"


@pytest.mark.parametrize("agent", ["codex", "codex-legacy", "cursor"])
def test_a_request_to_implement_the_plan_comes_with_the_plan(acm, project, agent):
    chat = scene(agent, project)
    chat.offer(PLAN)
    chat.ask("Implement the plan.")
    offered = f"assistant (proposal offered): {PLAN}"
    check_chat(acm, chat.id, "unfinished", [ASKED, offered, "user: Implement the plan."])
    assert hits(acm, "Gion") == [offered]


@pytest.mark.parametrize("agent", ["codex", "codex-legacy"])
def test_a_codex_turn_that_ends_on_a_plan_is_done(acm, project, agent):
    chat = scene(agent, project)
    chat.offer(PLAN)
    assert listing(acm)[chat.id]["ended"] == "done"


def test_a_plan_that_claude_took_to_a_new_chat_is_the_agents_and_not_the_users(acm, project):
    chat = scene("claude", project, ask=None)
    chat.inject(
        f"Implement the following plan:\n\n{PLAN}\n\nThe full transcript is at: old.jsonl",
        planContent=PLAN,
    )
    check_chat(acm, chat.id, "unfinished", ["user: Implement the following plan:", APPROVED])
    assert "Take the morning train" in listing(acm)[chat.id]["first"]


def test_words_that_go_with_a_plan_to_a_new_chat_are_the_users(acm, project):
    chat = scene("claude", project, ask=None)
    chat.inject(
        f"Implement the following plan:\n\n{PLAN}\n\nUser feedback on this plan: {WORDS}",
        planContent=PLAN,
    )
    assert events(acm, chat.id) == [
        "user: Implement the following plan:",
        APPROVED,
        f"user: {WORDS}",
    ]


@pytest.mark.parametrize("agent", ["codex", "codex-legacy"])
@pytest.mark.parametrize(
    "opening",
    ["PLEASE IMPLEMENT THIS PLAN:", "A previous agent produced the plan below. Carry it out.\n"],
)
def test_a_plan_that_codex_put_in_a_prompt_is_the_agents_and_not_the_users(
    acm, project, agent, opening
):
    chat = scene(agent, project, ask=f"{opening}\n{PLAN}")
    check_chat(acm, chat.id, "unfinished", ["user: Implement this plan:", APPROVED])
    assert "Take the morning train" in listing(acm)[chat.id]["first"]


def test_a_plan_that_codex_attached_as_a_file_is_read_from_it(acm, project, home):
    path = write(home / ".codex/attachments/a1/approved-plan.md", PLAN)
    chat = scene("codex", project, ask=f"Read the approved plan at {path} and implement it.")
    check_chat(acm, chat.id, "unfinished", ["user: Implement this plan:", APPROVED])


def test_a_request_stays_as_it_is_when_its_attached_plan_is_gone(acm, project, home):
    request = (
        f"Read the approved plan at {home}/.codex/attachments/a1/approved-plan.md and implement it."
    )
    assert events(acm, scene("codex", project, ask=request).id) == [f"user: {request}"]


def test_no_other_file_that_a_prompt_names_is_read(acm, project, home):
    request = f"Read the approved plan at {write(home / 'diary.md', PLAN)} and implement it."
    assert events(acm, scene("codex", project, ask=request).id) == [f"user: {request}"]


def test_a_prompt_that_only_speaks_of_a_plan_is_the_users_whole(acm, project):
    chat = scene("codex", project)
    words = "Why does the app write PLEASE IMPLEMENT THIS PLAN: at the top?"
    chat.ask(words)
    assert typed(acm.json("resume", chat.id)) == [ASK, words]
