"""Usage limits, as the real agents record them and show acm's line."""

import time

import pytest

from rig import script
from rig.agents.claude import subscribe
from support.chats import iso
from support.live import job_from
from support.sandbox import until
from support.terminal import terminal, trust_codex_hooks

HOURS = 3 * 3600


@pytest.fixture
def resets():
    """Have the model's server report 92% of five hours, and 31% of a week. Return the reset."""
    script.QUOTA.update(used=92, resets=int(time.time()) + HOURS)
    return iso(script.QUOTA["resets"]).replace(".000", "")


def figures(acm):
    return [(one["agent"], one.get("minutes"), one["used"]) for one in acm.json("usage")["usage"]]


def words(user):
    """Return the screen as one line, however it is wrapped."""
    return " ".join(user.screen().split())


def test_codex_warns_once_at_90_percent_and_once_at_the_limit(acm, rig, project, resets):
    acm("setup")
    trust_codex_hooks(project)
    with terminal("codex", project, columns=80, is_trusted=True) as user:
        for answer in ("One.", "Two."):
            user.submit(f"@say {answer}")
            user.wait_for(f"• {answer}")
            user.wait_for("acm: Codex has used 92% of its 5h limit")
        assert figures(acm) == [("codex", 300, 92), ("codex", 10080, 31)]
        assert acm.json("usage")["usage"][0]["resets"] == resets
        assert "codex  5h  ██████████████░░  92%" in acm("usage")

        user.submit("@limit")
        user.wait_for("hit your usage limit")
        user.submit("@say Three.")
        user.wait_for("• Three.")
        assert words(user).count("acm: Codex has used") == 1
        assert words(user).count("acm: Codex has hit its") == 1
        assert "--in claude" in words(user)


def test_claudes_status_line_gives_its_figures_and_shows_where_to_go(acm, home, project, resets):
    acm("setup", "--statusline")
    subscribe(home)
    with terminal("claude", project, columns=80) as user:
        user.submit("@say One.")
        user.wait_for("claude 5h 92%, 7d 31%")
        user.wait_for("To go on in Codex")
        assert figures(acm) == [("claude", 300, 92), ("claude", 10080, 31)]


def test_a_claude_worker_gives_its_figures_and_auto_picks_another_agent(acm, home, resets):
    subscribe(home)
    job_from(acm, "delegate", "claude", "@say Done.")
    job_from(acm, "delegate", "codex", "@say Done.")
    assert {(agent, used) for agent, minutes, used in figures(acm) if minutes == 300} == {
        ("claude", 92),
        ("codex", 92),
    }
    job = job_from(acm, "delegate", "auto", "@say Done.")
    assert (job["agent"], job["state"]) == ("opencode", "done")


@pytest.mark.parametrize("agent", ["copilot", "gemini", "opencode", "kilo", "pi"])
def test_the_user_sees_where_to_go_on_at_the_limit(acm, project, monkeypatch, agent):
    monkeypatch.setitem(script.ANSWERS, "Plan the trip.", "@limit")
    acm("setup")
    with terminal(agent, project) as user:
        user.submit("Plan the trip.")
        if agent == "gemini":
            user.answer("2. Stop", "2")
        until(lambda: "has hit its usage limit" in words(user), 120)
        if agent == "opencode":  # it would go on retrying
            user.escape()
            user.escape()


@pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
def test_the_user_sees_at_the_start_that_a_stopped_chat_is_waiting(rig, project, hooked, agent):
    rig.run("pi", "Plan the trip.", "@limit")
    with terminal(agent, project, is_trusted=True) as user:
        user.submit("@say Hello.")
        user.wait_for("acm: A pi chat here hit its usage limit")
