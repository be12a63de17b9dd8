"""Calls of MCP and web tools are part of a chat. What they only looked up is not kept."""

import pytest

from support.faults import holding
from support.reading import events, hits
from support.scenes import ASKED, scene

FOUND = "The crossing takes nine hours."
# Each agent's name for its tool that fetches a page, and for an MCP tool that reads an issue.
TOOLS = {
    "claude": ("WebFetch", "mcp__tracker__get_issue"),
    "copilot": ("web_fetch", "tracker-get_issue"),
    "gemini": ("web_fetch", "mcp_tracker_get_issue"),
    "opencode": ("webfetch", "tracker_get_issue"),
}


@pytest.mark.parametrize("agent", [*TOOLS, "codex", "codex-legacy"])
def test_a_call_that_changed_something_is_handed_on_with_its_result(acm, project, agent):
    chat = scene(agent, project)
    chat.open_issue("Book the ferry", "Opened 7")
    (action,) = acm.json("resume", chat.id)["actions"]
    assert action["call"].endswith("create_issue title=Book the ferry")
    assert action["output"] == "Opened 7"


@pytest.mark.parametrize(
    ("agent", "tool"), [(agent, tool) for agent, tools in TOOLS.items() for tool in tools]
)
def test_a_look_up_is_found_by_what_it_asked_and_its_result_is_not_stored(
    acm, project, state, agent, tool
):
    chat = scene(agent, project)
    chat.use(tool, {"url": "https://example.com/ferries"}, output=FOUND)
    assert events(acm, chat.id) == [ASKED, f"call: {tool} url=https://example.com/ferries\n[…]"]
    assert len(hits(acm, "ferries")) == 1
    assert not holding(state, FOUND)


def test_codexs_own_search_of_the_web_is_a_call(acm, project):
    chat = scene("codex-legacy", project)
    chat.add(
        chat.chat.response("web_search_call", action={"type": "search", "query": "Bergen ferries"})
    )
    assert events(acm, chat.id) == [ASKED, "call: web_search query=Bergen ferries\n[…]"]


@pytest.mark.parametrize("agent", ["codex", "codex-legacy"])
def test_why_codex_changed_its_to_do_list_is_its_own_words(acm, project, agent):
    chat = scene(agent, project)
    change = {
        "explanation": "No seats are left.",
        "plan": [{"step": "Try the train", "status": "pending"}],
    }
    chat.use("update_plan", change, "Plan updated")
    assert events(acm, chat.id) == [
        ASKED,
        "assistant: No seats are left.",
        "plan: [ ] Try the train",
    ]


def test_a_command_that_has_ended_is_not_running_when_it_is_polled_again(acm, project):
    codex = scene("codex-legacy", project)
    codex.use("exec_command", {"cmd": "make"}, "Process running with session ID 7\nOutput:\n")
    codex.use("write_stdin", {"session_id": 7}, "Process exited with code 2\nOutput:\nboom")
    codex.use("write_stdin", {"session_id": 7}, "write_stdin failed: Unknown process id 7")
    assert events(acm, codex.id)[-1] == "command: make\n(exit 2)\nboom"


def test_a_command_of_a_copilot_that_was_killed_stays_where_it_was_started(acm, project):
    copilot = scene("copilot", project)
    copilot.start("bash", {"command": "make"})
    copilot.add("session.resume")
    copilot.ask("Go on.")
    attempt = "attempt: make\nstarted, but no result was recorded"
    assert events(acm, copilot.id)[-2:] == [attempt, "user: Go on."]
