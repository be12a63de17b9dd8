"""Notes and holds, shared among the real agents after setup alone."""

import os
import shlex
import signal
import subprocess

import pytest

from support.live import APPROVAL, HEADLESS, call
from support.sandbox import until


@pytest.fixture(autouse=True)
def set_up(acm, rig):
    acm("setup", "--no-hooks")


def holders(acm):
    return {hold["path"]: hold for hold in acm.json("status").get("held", [])}


def keep_holding(acm, rig, agent, path):
    """Start a chat that claims `path` and then stays in its turn."""
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    running = rig.start(
        agent, call("context", hold=[path]), "@sleep 900", flags=APPROVAL.get(agent, ()), **quiet
    )
    until(lambda: path in holders(acm), 180)
    return running


def test_a_note_saved_in_one_agent_reaches_the_others(acm, rig):
    notes = {agent: f'The "{agent}" ferry leaves at nine\n京都 🚢' for agent in HEADLESS}
    for agent, text in notes.items():
        run = rig.use(agent, f"Remember this, {agent}.", call("note_add", text=text, tier="long"))
        assert acm.json("read", run.result["id"])["chat"] == run.chat
    for agent in HEADLESS:
        seen = rig.use(agent, call("context")).result["notes"]
        assert {note["by"]: note["text"] for note in seen} == notes, agent


@pytest.mark.parametrize(
    ("agent", "other"),
    [
        ("codex", "claude"),
        ("claude", "opencode"),
        ("opencode", "codex"),
        ("gemini", "copilot"),
        ("copilot", "gemini"),
        ("kilo", "pi"),
        ("pi", "kilo"),
    ],
)
def test_a_held_file_is_busy_for_another_agent_and_for_a_second_chat_of_the_same(
    acm, rig, agent, other
):
    running = keep_holding(acm, rig, agent, "plan.md")
    # A transcript can lag behind the calls.
    (first,) = until(lambda: acm.json("chats").get("chats"), 120)

    second = rig.use(agent, call("context", hold=["plan.md"]))
    assert [(hold["path"], hold["agent"]) for hold in second.result["busy"]] == [("plan.md", agent)]
    working = {chat.get("chat"): chat.get("own", False) for chat in second.result["working"]}
    assert working == {first["chat"]: False, second.chat: True}

    busy = rig.use(other, call("context", hold=["plan.md"])).result["busy"]
    assert [(hold["path"], hold["agent"]) for hold in busy] == [("plan.md", agent)]

    os.killpg(running.pid, signal.SIGKILL)
    until(lambda: not holders(acm), 60)


def test_the_command_line_inside_codexs_sandbox_reads_and_points_writes_to_the_tool(acm, rig):
    acm("note", "The ferry leaves at nine")
    chat = rig.run("claude", "Plan the trip to Nara.", "@say Planned.").chat
    acm("index")

    def inside(*args):
        line = shlex.join(acm.using(cache=None).argv(*args))
        output, _, code = rig.run("codex", f"@shell {line}; echo exit $?").answer.rpartition(
            "exit "
        )
        assert "Traceback" not in output
        return output, int(code)

    refusal, code = inside("note", "The bus leaves at ten")
    assert code == 1 and "MCP" in refusal, refusal
    assert [note["text"] for note in acm.json("notes")["notes"]] == ["The ferry leaves at nine"]
    for args, expected in [
        (["context"], "The ferry leaves at nine"),
        (["search", "ferry"], "The ferry leaves at nine"),
        (["search", "Nara"], "Plan the trip to Nara."),
        (["resume", chat], "Plan the trip to Nara."),
    ]:
        output, code = inside(*args)
        assert code == 0 and expected in output, output


@pytest.mark.parametrize("agent", ["claude", "copilot", "pi"])
def test_the_command_line_in_an_agents_shell_speaks_for_that_chat(acm, rig, agent):
    line = shlex.join(acm.using(cache=None).argv("--json", "note", "The ferry leaves at nine"))
    run = rig.run(agent, f"@shell {line}", flags=["--allow-all"] if agent == "copilot" else [])
    note = acm.json("read", run.result["id"])
    assert (note["by"], note["chat"]) == (agent, run.chat)
