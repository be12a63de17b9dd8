"""News in the real agents: it reaches the model once, and nothing does when nothing happened."""

import time

import pytest

from rig import script
from rig.agents.claude import subscribe
from support.chats import ClaudeChat
from support.live import EVERY_AGENT, call
from support.repos import write
from support.sandbox import until
from support.terminal import terminal, trust_codex_hooks

every_agent = pytest.mark.parametrize("agent", EVERY_AGENT, indirect=True)
NEWS = "News from acm"
NOTE = "Never book a night bus to 京都"
WORDS = "Drop the ferry: we take the train."
WAKE_UP = "Your claude.ai usage limit has reset."


def continue_elsewhere(rig, chat, successor):
    steps = call("resume", chat=chat), "@write train.md 9:10", "@say Changed."
    return rig.use(successor, WORDS, *steps)


@every_agent
def test_a_chat_hears_once_of_its_continuation_and_of_a_note_in_mid_turn(acm, rig, hooked, agent):
    first = rig.run(agent, "Plan the ferry trip.", "@write plan.md Ferry", "@say Planned.")
    assert "from acm" not in first.sent.lower()

    sequel = continue_elsewhere(rig, first.chat, "pi" if agent == "claude" else "claude")
    since = len(rig.requests)
    back = rig.run(agent, "go on", "@write back.md Here", "@say Back.", resume=first.chat)
    assert rig.count(WORDS, since) == rig.count(NEWS, since) == 1
    assert f"resume with chat {sequel.chat}" in back.sent
    assert "That chat edited train.md" in back.sent

    script.MEANWHILE.append(lambda: acm("note", NOTE, "--tier", "long"))
    since = len(rig.requests)
    steps = "@write a.md A", "@meanwhile", "@write b.md B", "@write c.md C", "@say Written."
    rig.run(agent, *steps, resume=first.chat)
    assert rig.count(NOTE, since) == 1
    assert rig.count(WORDS, since) <= 1  # in its history, if the agent keeps it there

    handoff = acm.json("resume", first.chat)
    own = [message["text"] for message in handoff["messages"] if "chat" not in message]
    assert [text for text in own if "from acm" in text.lower()] == []


@pytest.mark.parametrize("agent", ["claude", "copilot", "codex", "opencode", "pi"], indirect=True)
def test_a_note_arrives_after_a_failed_tool_and_is_no_part_of_its_output(acm, rig, hooked, agent):
    script.MEANWHILE.append(lambda: acm("note", NOTE, "--tier", "long"))
    steps = "@write a.md A", "@meanwhile", "@shell sh -c 'echo boom; exit 3'", "@say Failed."
    run = rig.run(agent, *steps, flags=["--allow-all"] if agent == "copilot" else [])
    assert rig.count(NOTE) == 1
    failed = acm.json("resume", run.chat)["failed"]
    assert (failed["exit"], failed["output"]) == (3, "boom")


@every_agent
def test_a_chat_hears_of_another_that_edits_the_same_file(acm, rig, project, hooked, agent):
    write(project / "plan.md", "Nara\n")
    turn = {"user": "Plan Nara.", "actions": [{"edit": "new.md"}, {"edit": "plan.md"}]}
    other = ClaudeChat(project, [turn], "unfinished", at=time.time())
    run = rig.run(agent, "@write new.md Kyoto", "@write b.md B", "@say Written.")
    assert "A claude chat is working here, on new.md, plan.md." in run.sent
    assert rig.count(f"(claude, {other.id}) has edited new.md, as this one has.") == 1


def test_claudes_own_memory_reaches_the_other_agents(acm, rig, home, project):
    acm("setup")
    rig.run("claude", "@say Hello.")
    (folder,) = (home / ".claude/projects").iterdir()
    rig.run("claude", f"@write {folder}/memory/bus.md {NOTE}", "@say Saved.")
    assert NOTE in rig.run("opencode", "@say Hello.").sent
    assert NOTE not in rig.run("claude", "@say Hello.").sent


def test_codex_runs_acms_hooks_beside_the_users_inline_ones(acm, rig, home, project):
    config = home / ".codex/config.toml"
    own = '\n[[hooks.Stop]]\n[[hooks.Stop.hooks]]\ntype = "command"\ncommand = "true"\n'
    config.write_text(config.read_text() + own)
    acm("setup")
    assert "Issues" not in trust_codex_hooks(project)
    acm("note", NOTE, "--tier", "long")
    trusted = config.read_text()
    acm("setup")
    assert config.read_text() == trusted
    run = rig.run("codex", "@say Hello.")
    assert NOTE in run.sent
    assert "hooks.json" not in run.stdout + run.stderr
    assert "hooks are in place" in acm("doctor").partition("codex")[2].partition("claude")[0]


@pytest.mark.parametrize("is_taken_over", [True, False], ids=["taken over", "left alone"])
def test_at_the_reset_claude_goes_on_unless_it_was_taken_over(
    acm, rig, home, project, is_taken_over
):
    acm("setup")
    subscribe(home)
    script.QUOTA.update(used=50, resets=int(time.time()) + 25)
    with terminal("claude", project, columns=80) as user:
        user.submit("@limit")
        user.wait_for("continue automatically")
        script.QUOTA.update(used=1, resets=int(time.time()) + 18_000)
        if is_taken_over:
            # Claude may show the limit before it has written its transcript.
            (chat,) = until(lambda: acm.json("chats").get("chats"))
            continue_elsewhere(rig, chat["chat"], "codex")
            until(lambda: "was continued in Codex" in user.screen(), 300)
            assert WAKE_UP not in rig.sent("claude")
            user.submit("go on")
            until(lambda: WORDS in rig.sent("claude"), 60)
        else:
            until(lambda: WAKE_UP in rig.sent("claude"), 300)
            assert NEWS not in rig.sent("claude")
