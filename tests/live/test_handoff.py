"""What a real agent records outside its plain prompts and replies reaches the next agent.

The scripts are in `rig.script.ANSWERS`, not in the prompts, where a handoff would find the
expected words whatever acm had read.
"""

import re

import pytest

from rig.script import ANSWERS
from support.live import call
from support.terminal import terminal

ASK = "Arrange the trip to Kyoto."
ASK_FOR_PLAN = "Now show me your proposal."
REFUSAL = "Never book a night bus."
PLAN = "Take the morning train, then walk to Gion."
BRIEF = "Find three hotels near the station."
GOAL = "Get every booking confirmed."
READY = "I have looked around."
DONE = "That is all done."

PLAN_MODE = {
    "claude": ["--permission-mode", "plan"],
    "copilot": ["--mode", "plan"],
    "gemini": ["--approval-mode", "plan"],
    "opencode": ["--agent", "plan"],
}
PLAN_ENV = {"OPENCODE_EXPERIMENTAL_PLAN_MODE": "1"}
EXIT_PLAN_MODE = {
    "claude": call("ExitPlanMode"),
    "copilot": call("exit_plan_mode", summary="A short trip"),
    "gemini": call("exit_plan_mode", plan_filename="trip.md"),
    "opencode": call("plan_exit"),
}
PLAN_QUESTION = {
    "claude": "Would you like to proceed?",
    "copilot": "Accept plan and continue",
    "gemini": "Ready to start implementation?",
    "opencode": "Switch to build agent and start",
}
APPROVE_KEY = {"claude": "2", "copilot": "2", "gemini": "1", "opencode": "1"}
SEND_SUB_AGENT = {
    "claude": [call("Agent", description="Hotels", prompt=BRIEF, run_in_background=False)],
    "codex": [
        call("spawn_agent", task_name="hotels", message=BRIEF),
        call("wait_agent", timeout_ms=60000),
    ],
    "copilot": [
        call("task", name="inns", description="Hotels", agent_type="general-purpose", prompt=BRIEF)
    ],
    "gemini": [call("invoke_agent", agent_name="generalist", prompt=BRIEF)],
    "opencode": [call("task", description="Hotels", subagent_type="general", prompt=BRIEF)],
}
REPORT = {
    "claude": call("SubagentHandback", message="Found them."),
    "codex": "@say Found them.",
    "copilot": "@say Found them.",
    "gemini": call("complete_task", result={"response": "Found them."}),
    "opencode": "@say Found them.",
}


@pytest.fixture(autouse=True)
def forget_scripts():
    yield
    ANSWERS.clear()


def script(prompt, *lines):
    ANSWERS[prompt] = "\n".join(lines)


def handoff_from(acm, rig, source):
    """What another real agent is given when it resumes the source's chat."""
    acm("setup")  # only now, or Codex would first have asked about the hooks
    successor = "codex" if source == "claude" else "claude"
    handoff = rig.use(successor, "Continue.", call("resume", source=source)).result
    if "choose" in handoff:  # a plan was taken to a new chat
        (chat,) = [one["chat"] for one in handoff["choose"] if one.get("first") != ASK]
        handoff = rig.use(successor, "The new one.", call("resume", chat=chat)).result
    print(handoff)  # pytest shows it when the test has failed
    assert handoff.get("from") == source
    return handoff


def typed(handoff):
    return [message["text"] for message in handoff["messages"] if message["role"] == "user"]


def has_plan(handoff):
    return any(PLAN in message["text"] for message in handoff["messages"])


def propose_plan(rig, user, agent):
    """Two turns, since the first tells the model where its plan file is."""
    script(ASK, f"@say {READY}")
    user.submit(ASK)
    user.wait_for(READY)
    path = "trip.md"  # Gemini CLI's model names its own
    if agent != "gemini":
        path = re.findall(r"/\S+/plan(?:s/[\w-]+)?\.md", rig.sent(agent))[-1]
    script(ASK_FOR_PLAN, f"@write {path} {PLAN}", EXIT_PLAN_MODE[agent], f"@say {DONE}")
    user.submit(ASK_FOR_PLAN)


def refuse_edit(user, agent):
    if agent == "claude":
        user.answer("❯ 1. Yes", "Down")
        user.answer("❯ 2. Yes", "Down")
        user.answer("tab to amend", "Tab")
        user.type(REFUSAL)
        user.answer("Do you want to create", "Enter")
    elif agent == "copilot":
        user.answer("❯ 1. Yes", "3")
        user.type(REFUSAL)
        user.answer("Do you want to create", "Enter")
    elif agent == "codex":  # this and the next end the turn, so the words are a new prompt
        user.answer("Would you like to make the following edits?", "3")
        user.wait_for("Conversation interrupted")
        user.submit(REFUSAL)
    else:
        user.answer("Apply this change?", "4")
        user.wait_for("Request cancelled")
        user.submit(REFUSAL)


@pytest.mark.parametrize("agent", ["claude", "copilot", "codex", "gemini"])
def test_words_that_refuse_an_edit_are_the_users(acm, rig, project, agent):
    script(ASK, "@write bus.md Night bus", f"@say {DONE}")
    script(REFUSAL, f"@say {DONE}")
    flags = ["-a", "on-request", "-s", "read-only"] if agent == "codex" else []
    with terminal(agent, project, *flags) as user:
        user.submit(ASK)
        refuse_edit(user, agent)
        user.wait_for(DONE)
    assert not (project / "bus.md").exists()

    handoff = handoff_from(acm, rig, agent)
    assert typed(handoff) == [ASK, REFUSAL]
    assert "bus.md" not in handoff.get("files", [])


def test_words_that_refuse_an_opencode_sub_agents_command_are_the_users(acm, rig, project):
    """OpenCode asks for words only when the request is a sub-agent's."""
    script(ASK, *SEND_SUB_AGENT["opencode"], f"@say {DONE}")
    script(BRIEF, "@shell touch bus.md", REPORT["opencode"])
    with terminal("opencode", project, env={"OPENCODE_PERMISSION": '{"bash": "ask"}'}) as user:
        user.submit(ASK)
        user.answer("Permission required", "Escape")
        user.type(REFUSAL)
        user.answer("Reject permission", "Enter")
        user.wait_for(DONE)
    assert not (project / "bus.md").exists()

    assert typed(handoff_from(acm, rig, "opencode")) == [ASK, REFUSAL]


@pytest.mark.parametrize(
    ("agent", "first_choice", "key"),
    [("claude", "❯ 1. Yes", "3"), ("copilot", "❯ 1. Accept", "4"), ("gemini", "● 1.  Yes", "3")],
    ids=["claude", "copilot", "gemini"],
)
def test_words_that_refuse_a_plan_are_the_users(acm, rig, project, agent, first_choice, key):
    script(REFUSAL, f"@say {DONE}")
    with terminal(agent, project, *PLAN_MODE[agent]) as user:
        propose_plan(rig, user, agent)
        user.answer(first_choice, key)
        user.type(REFUSAL)
        user.answer(PLAN_QUESTION[agent], "Enter")
        user.wait_for(DONE)

    assert typed(handoff_from(acm, rig, agent)) == [ASK, ASK_FOR_PLAN, REFUSAL]


@pytest.mark.parametrize("agent", PLAN_MODE)
def test_an_approved_plan_is_handed_on(acm, rig, project, agent):
    # OpenCode and Copilot CLI go on with prompts of their own.
    script("Execute the plan", f"@say {DONE}")
    script("Plan mode is no longer active", f"@say {DONE}")
    with terminal(agent, project, *PLAN_MODE[agent], env=PLAN_ENV) as user:
        propose_plan(rig, user, agent)
        user.answer(PLAN_QUESTION[agent], APPROVE_KEY[agent])
        user.wait_for(DONE)

    assert has_plan(handoff_from(acm, rig, agent))


def test_a_plan_that_claude_takes_to_a_new_chat_is_handed_on(acm, rig, project):
    settings = ["--settings", '{"showClearContextOnPlanAccept": true}']
    script("Implement the following plan", f"@say {DONE}")
    with terminal("claude", project, *PLAN_MODE["claude"], *settings) as user:
        propose_plan(rig, user, "claude")
        user.answer("1. Yes, clear context", "1")
        user.wait_for(DONE)

    assert has_plan(handoff_from(acm, rig, "claude"))


@pytest.mark.parametrize("key", ["1", "2"], ids=["same chat", "new chat"])
def test_a_plan_approved_in_codex_is_handed_on(acm, rig, project, key):
    script(ASK, f"@say {READY} <proposed_plan>{PLAN}</proposed_plan>")
    script("Implement the plan", f"@say {DONE}")
    script("Read the approved plan", f"@say {DONE}")
    with terminal("codex", project) as user:
        user.slash_command(f"/plan {ASK}")
        user.answer("Implement this plan?", key)
        user.wait_for(DONE)

    assert has_plan(handoff_from(acm, rig, "codex"))


def test_a_codex_goal_is_the_users(acm, rig, project):
    script(GOAL, call("update_goal", status="complete"), f"@say {DONE}")
    with terminal("codex", project) as user:
        user.slash_command(f"/goal {GOAL}")
        user.wait_for(DONE)

    (text,) = typed(handoff_from(acm, rig, "codex"))
    assert GOAL in text


@pytest.mark.parametrize("agent", SEND_SUB_AGENT)
def test_a_sub_agents_edit_is_handed_on_and_its_brief_is_not_the_users(acm, rig, project, agent):
    script(ASK, *SEND_SUB_AGENT[agent], f"@say {DONE}")
    script(BRIEF, "@write hotels.md Ryokan", REPORT[agent])
    rig.run(agent, ASK)
    assert (project / "hotels.md").read_text() == "Ryokan\n"

    handoff = handoff_from(acm, rig, agent)
    assert typed(handoff) == [ASK]
    assert "hotels.md" in handoff.get("files", [])
