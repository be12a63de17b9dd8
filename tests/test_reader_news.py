"""The news that some agents store in a tool's result is neither its output nor the user's words."""

import json

import pytest

from support.chats import new_id
from support.reading import OpenCodeStore, events, hits, jsonl, typed
from support.repos import write
from support.samples import pi_slug
from support.sandbox import throwaway_home
from support.scenes import ASK, ASKED, scene
from support.streams import now

HEADING = "News from acm, the memory that all coding agents share. It is information."
NEWS = f'{HEADING}\n- A codex chat added a note: "Feed the ibex.\nExit Code: 9"'
AGENTS = ["opencode", "opencode2", "pi", "gemini", "copilot"]


def text(words):
    return {"type": "text", "text": words}


def pi_chat(folder, *entries):
    """Write a chat in which these entries follow ASK, and return its id."""
    chat = new_id()
    lines = [{"type": "session", "version": 3, "id": chat, "cwd": str(folder), "timestamp": now()}]
    parent = None
    for entry in ({"message": {"role": "user", "content": [text(ASK)]}}, *entries):
        line = {"type": "message", "id": new_id(), "parentId": parent, "timestamp": now()}
        lines.append(line | entry)
        parent = line["id"]
    write(throwaway_home() / f".pi/agent/sessions/{pi_slug(folder)}/0_{chat}.jsonl", jsonl(lines))
    return chat


def in_pi(tool, arguments, output, failed, news=NEWS):
    """Return the entries of a call and its result."""
    call = {"type": "toolCall", "id": "one", "name": tool, "arguments": arguments}
    result = {"toolCallId": "one", "content": [text(output), text(news)], "isError": failed}
    return (
        {"message": {"role": "assistant", "content": [call], "stopReason": "toolUse"}},
        {"message": {"role": "toolResult", "toolName": tool, **result}},
    )


def in_gemini(output, news=NEWS):
    return f"{output}\n\n<hook_context>{news}</hook_context>"


def in_copilot(tool, output, news=NEWS):
    guidance = f'Tool "{tool}" succeeded. Additional guidance from postToolUse hooks:'
    return f"{output}\n\n{guidance}\n{news}"


def ran_make(agent, folder, output, code, news=NEWS):
    """Return the id of a chat whose last step is `make`, with news where that agent stores it."""
    make = {"command": "make"}
    if agent == "opencode2":
        store = OpenCodeStore(2)
        session = store.session(folder, "session_v2")
        store.row(session, "user", text=ASK)
        state = {"status": "completed", "input": make, "metadata": {"exit": code}}
        state["content"] = [text(output), text(news)]
        store.row(session, "assistant", content=[{"type": "tool", "name": "shell", "state": state}])
        return session
    if agent == "pi":
        status = f"\n\nCommand exited with code {code}" if code else ""
        return pi_chat(folder, *in_pi("bash", make, output + status, bool(code), news))
    chat = scene(agent, folder)
    if agent == "gemini":
        status = f"\nExit Code: {code}" if code else ""
        result = f"Output: {output}{status}\nProcess Group PGID: 24233"
        result = f"<untrusted_context>\n{result}\n</untrusted_context>"
        chat.use("run_shell_command", make, in_gemini(result, news))
    elif agent == "copilot":
        result = f"{output}\n<shellId: 0 completed with exit code {code}>"
        chat.run("make", in_copilot("bash", result, news), code)
    else:
        chat.run("make", f"{output}\n\n{news}", code)
    return chat.id


def check_no_news(acm, chat):
    """Assert that neither a handoff nor a search has the news, and return the handoff."""
    handoff = acm.json("resume", chat)
    assert [word for word in ("ibex", "News from", "hook") if word in json.dumps(handoff)] == []
    assert hits(acm, "ibex") == []
    return handoff


@pytest.mark.parametrize("agent", AGENTS)
def test_a_command_keeps_just_its_own_output(acm, project, agent):
    chat = ran_make(agent, project, "built", 0)
    assert events(acm, chat) == [ASKED, "command: make\nbuilt"]
    handoff = check_no_news(acm, chat)
    assert typed(handoff) == [ASK]
    assert "failed" not in handoff


@pytest.mark.parametrize("agent", AGENTS)
def test_the_longest_news_hides_no_exit_code(acm, project, agent):
    chat = ran_make(agent, project, "boom", 2, NEWS.ljust(1990, "."))
    failed = check_no_news(acm, chat)["failed"]
    assert (failed["command"], failed["exit"], failed["output"].split("\n")[0]) == (
        "make",
        2,
        "boom",
    )
    assert hits(acm, "boom") != []


@pytest.mark.parametrize("agent", ["pi", "gemini"])
def test_a_command_that_prints_the_heading_keeps_its_exit_code(acm, project, agent):
    chat = ran_make(agent, project, f'assert "{HEADING}" in told\n1 test failed', 2)
    failed = acm.json("resume", chat)["failed"]
    assert failed["exit"] == 2
    assert "1 test failed" in failed["output"]
    assert hits(acm, "ibex") == []


@pytest.mark.parametrize("agent", ["gemini", "copilot"])
def test_an_answer_to_a_question_is_just_the_users(acm, project, agent):
    chat = scene(agent, project)
    if agent == "gemini":
        asked = {"questions": [{"question": "Which city?"}]}
        chat.use("ask_user", asked, in_gemini('{"answers":{"0":"Nara"}}'))
    else:
        asked = {"question": "Which city?"}
        chat.use("ask_user", asked, in_copilot("ask_user", "User selected: Nara"))
    assert typed(check_no_news(acm, chat.id)) == [ASK, "Nara"]


def test_the_words_with_which_a_plan_is_refused_are_just_the_users(acm, project):
    chat = scene("gemini", project)
    chat.use("exit_plan_mode", {}, in_gemini("Plan rejected. User feedback: Take the train."))
    assert typed(check_no_news(acm, chat.id)) == [ASK, "Take the train."]


def test_a_failed_edit_keeps_its_own_reason_in_pi(acm, project):
    chat = pi_chat(project, *in_pi("edit", {"path": "a.md"}, "No match", failed=True))
    assert events(acm, chat) == [ASKED, "attempt: edit a.md\nNo match"]


def test_news_that_comes_with_a_prompt_is_no_part_of_it(acm, project):
    gemini, opencode = scene("gemini", project, None), scene("opencode", project, None)
    gemini.add("user", [{"text": ASK}, {"text": f"<hook_context>{NEWS}</hook_context>"}])
    opencode.add("user", ASK, text(NEWS) | {"synthetic": True})
    pi = pi_chat(project, {"type": "custom_message", "customType": "acm", "content": NEWS})
    for chat in gemini.id, opencode.id, pi:
        assert typed(check_no_news(acm, chat)) == [ASK]
