"""At a usage limit the next agent continues the same job."""

import pytest

from support import standin as do
from support.jobs import WORKERS, Boss, Gate, runs_acm
from support.store import sql


@pytest.fixture
def boss(acm):
    return Boss(acm)


LIMIT = (do.stderr("You've hit your usage limit"), do.exit(1))


@pytest.mark.parametrize(("first", "second"), list(zip(WORKERS, WORKERS[1:] + WORKERS[:1])))
def test_the_fallback_continues_the_job_with_a_handoff(boss, standin, first, second):
    work = [
        do.edit("day1.md"),
        do.say("Day one is at Fushimi."),
        do.command("make check", "boom", 2),
    ]
    standin(first, *work, *(LIMIT if first == "cursor" else [do.replay("limit")]))
    heir = standin(second, do.edit("day2.md"), do.say("Both days are planned."))
    job = boss.run(
        first, "Plan two days", fallback=[second], model="first-only", done_when="Both exist"
    )
    assert (job["state"], job["agent"], job["result"]) == ("done", second, "Both days are planned.")
    assert (job["files"], job["chat"]) == (["day1.md", "day2.md"], heir.runs[0].chat)
    assert job.keys() & {"error", "resets"} == set()
    for part in ("\nPlan two days\n", "Both exist", "Fushimi", "day1.md", "limit", job["id"]):
        assert part in heir.runs[0].stdin
    assert {"first-only", "resume", "--resume"} & set(heir.runs[0].argv) == set()
    timeline = boss.call("context", full=True)["timeline"]
    (limited,) = [entry for entry in timeline if "limit" in entry.get("text", "")]
    assert limited["by"] == first and f"{second} continues" in limited["text"]


def test_the_handoff_comes_from_the_first_workers_own_chat(boss, standin):
    plan = {"plan": [["Book the ryokan", "pending"]]}
    turn = {
        "assistant": "Nara is closed on Mondays.",
        "actions": [plan, {"run": "make check", "exit": 2}],
    }
    standin("codex", do.transcript(turn, ending="limit"), do.replay("limit"))
    heir = standin("claude", do.transcript({"assistant": "Done."}), do.say("Done."))
    job = boss.run("codex", "Plan a xylophone tour", fallback=["claude"])
    for part in ("Nara is closed", "Book the ryokan", "make check"):
        assert part in heir.runs[0].stdin
    assert heir.runs[0].stdin.count("## Task") == 1
    assert {chat["agent"]: chat["job"] for chat in boss.call("chats")["chats"]} == dict.fromkeys(
        ("codex", "claude"), job["id"]
    )


def test_the_default_fallback_and_a_tasks_own(boss, acm, standin):
    acm("config", "fallback", "gemini")
    standin("codex", *LIMIT)
    standin("gemini")
    standin("claude")
    assert boss.run("codex")["agent"] == "gemini"
    assert boss.run("codex", fallback=["claude"])["agent"] == "claude"


def test_the_chain_passes_over_agents_that_are_missing_or_limited(boss, standin):
    spent = [standin(agent, *LIMIT) for agent in ("codex", "claude", "opencode")]
    standin("copilot")
    assert boss.run("opencode")["state"] == "limited"
    job = boss.run("codex", fallback=["codex", "cursor", "opencode", "claude", "copilot"])
    assert (job["state"], job["agent"]) == ("done", "copilot")
    assert [len(worker.runs) for worker in spent] == [1, 1, 1]


def test_with_no_fallback_the_free_agents_are_named_and_context_shows_the_limit(
    boss, connect, standin
):
    standin("codex", do.replay("limit"))
    idle = [standin("claude"), standin("gemini")]
    job = boss.run("codex")
    assert job["state"] == "limited"
    assert [agent for agent in WORKERS if agent in job["next"]] == ["claude", "gemini"]
    assert [worker.runs for worker in idle] == [[], []]
    (limit,) = connect("gemini").call("context")["limited"]
    assert (limit["agent"], limit["until"][:10]) == ("codex", "2030-01-01")


def test_when_all_are_limited_the_job_is_and_limits_lapse(boss, standin, state):
    standin("codex", do.replay("limit"))
    standin("gemini", do.replay("limit"))
    job = boss.run("codex", fallback=["gemini", "codex"])
    assert (job["state"], job["agent"]) == ("limited", "gemini")
    assert "resets" not in job
    assert "No other agent" in job["next"]
    assert {limit["agent"] for limit in boss.call("context")["limited"]} == {"codex", "gemini"}
    sql(state, "UPDATE limits SET at = at - 86400")
    assert [limit["agent"] for limit in boss.call("context", full=True)["limited"]] == ["codex"]


@pytest.mark.parametrize(
    ("step", "state"), [(do.exit(1), "failed"), (do.replay("denied"), "needs_approval")]
)
def test_only_a_limit_fails_over(boss, standin, step, state):
    standin("codex", step)
    heir = standin("claude")
    assert boss.run("codex", fallback=["claude"])["state"] == state
    assert heir.runs == []


def test_a_read_only_job_stays_so(boss, standin):
    standin("codex", *LIMIT)
    cursor, claude = standin("cursor"), standin("claude")
    assert boss.run("codex", fallback=["cursor", "claude"], read_only=True)["agent"] == "claude"
    assert cursor.runs == []
    assert "--disallowedTools" in claude.runs[0].argv


def test_replies_pass_to_the_agent_that_took_over(boss, standin):
    standin("codex", do.say("QUESTION: Which city?")).then(*LIMIT)
    heir = standin("claude", do.say("QUESTION: Which month?")).then(do.say("Planned."))
    job = boss.control(boss.run("codex", fallback=["claude"]), "reply", "Kanazawa")
    assert (job["state"], job["agent"]) == ("blocked", "claude")
    assert "Kanazawa" in heir.runs[0].stdin
    assert boss.control(job, "reply", "May")["state"] == "done"
    assert heir.runs[1].chat == heir.runs[0].chat


def test_an_earlier_answer_is_not_lost_when_the_limit_comes_in_a_later_turn(boss, standin):
    standin("gemini", do.say("QUESTION: Which city?")).then(do.say("QUESTION: Which month?")).then(
        *LIMIT
    )
    heir = standin("claude")
    job = boss.control(boss.run("gemini", fallback=["claude"]), "reply", "Kanazawa")
    boss.control(job, "reply", "November")
    assert "November" in heir.runs[0].stdin
    assert "Kanazawa" in heir.runs[0].stdin


def test_the_first_workers_holds_are_freed_and_its_successor_can_be_cancelled(boss, acm, standin):
    standin("codex", runs_acm(acm, "context", "--hold", "plan.md"), *LIMIT)
    heir = standin("claude", Gate().step)
    job = boss.start("codex", fallback=["claude"])
    heir.started()
    status = acm.json("status")
    assert (status["jobs"][0]["agent"], status["jobs"][0]["state"], status.get("held")) == (
        "claude",
        "running",
        None,
    )
    assert boss.control(job, "cancel")["state"] == "cancelled"


def test_a_fallback_that_may_not_see_the_chats_is_named_at_the_start(acm, standin):
    standin("codex", do.say("Planned."))
    acm("config", "agents", "codex", "pi")
    (warning,) = acm.json("delegate", "codex", "Plan", "--fallback", "kilo", "pi")["problems"]
    assert warning.startswith("kilo will not take over")


def test_a_fallback_from_the_settings_that_may_not_see_them_is_named_at_the_limit(acm, standin):
    standin("codex", do.replay("limit"))
    standin("claude", do.say("Planned."))
    acm("config", "agents", "codex")
    acm("config", "fallback", "claude")
    assert "claude did not take over" in acm("delegate", "codex", "Plan")
