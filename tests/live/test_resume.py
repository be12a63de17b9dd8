"""After setup alone, one real agent continues a chat that another really had."""

import pytest

from support.live import EVERY_AGENT, call

FIRST = "Plan the trip to 京都, and never book a night bus."
SECOND = "Now add the hotels."


def have_chat(rig, agent, ending):
    """Two turns, each with an edit. Gives the chat's id."""
    chat = rig.run(
        agent, FIRST, "@write plan.md Day 1: Nara", "@say The first day is planned."
    ).chat
    last = "@limit" if ending == "limit" else "@say The hotels are in."
    rig.run(agent, SECOND, "@write hotels.md Ryokan", last, resume=chat, code=None, timeout=400)
    return chat


@pytest.mark.parametrize(
    ("source", "ending", "successors"),
    [
        ("codex", "limit", "claude opencode gemini copilot"),
        ("claude", "limit", "codex opencode"),
        ("opencode", "limit", "codex claude"),
        ("copilot", "limit", "gemini"),
        ("codex", "done", "claude"),
        ("claude", "done", "copilot"),
        ("opencode", "done", "codex"),
        ("gemini", "done", "codex"),
        ("kilo", "done", "pi"),
        ("pi", "limit", "kilo"),
    ],
)
def test_the_model_receives_the_words_the_files_and_the_ending(
    acm, rig, source, ending, successors
):
    acm("setup")
    chat = have_chat(rig, source, ending)

    threads = set()
    said = [FIRST, SECOND]
    for agent in successors.split():
        request = f"Continue from {source}, {agent}."
        run = rig.use(agent, request, call("resume", source=source))
        handoff = run.result  # the scripted model repeats what it was given
        assert (handoff["from"], handoff["chat"], handoff["ended"]) == (source, chat, ending), agent
        typed = [
            message["text"].split("\n")[0]
            for message in handoff["messages"]
            if message["role"] == "user"
        ]
        assert typed == said, agent
        said.append(request)  # it is now said in that chat's thread
        assert sorted(handoff["files"]) == ["hotels.md", "plan.md"], agent
        assert "The first day is planned." in run.sent
        assert acm.json("status", "--chat", run.chat)["thread"] == handoff["thread"], agent
        threads.add(handoff["thread"]["id"])
    assert len(threads) == 1


@pytest.mark.parametrize("agent", EVERY_AGENT, indirect=True)
def test_the_callers_own_chat_is_not_a_candidate(acm, rig, agent):
    acm("setup")
    earlier = rig.run(agent, FIRST, "@say Planned.").chat
    handoff = rig.use(agent, "Continue.", call("resume")).result
    assert handoff.get("chat") == earlier, handoff


def test_claude_offers_the_prompt_as_a_slash_command(acm, rig, connect):
    acm("setup")
    reply = connect().request("prompts/get", {"name": "continue", "arguments": {"source": "codex"}})
    assert (
        reply["result"]["messages"][0]["content"]["text"]
        in rig.run("claude", "/mcp__acm__continue codex").sent
    )
