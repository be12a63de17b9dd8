"""Each state of a job is what really happened, for every agent."""

import calendar
import json
import time

import pytest

from support import standin as do
from support.jobs import ACTIVE, WORKERS, Boss, Gate, all_gone, nothing_left
from support.sandbox import until


@pytest.fixture
def boss(acm):
    return Boss(acm)


OPENCODE_2 = {"version": "2.2.5"}


def moment(text):
    return calendar.timegm(time.strptime(text[:16], "%Y-%m-%dT%H:%M"))


@pytest.mark.parametrize(
    ("agent", "sample", "answer", "tokens"),
    [
        (
            "codex",
            "done",
            "I wrote plan.md with day 1 in 京都. Days 2 and 3 are still open.",
            (6000, 170),
        ),
        ("claude", "done", "packing.md is written.", (200, 40)),
        ("opencode", "done", "I wrote plan.md with three days.", None),
        ("opencode", "v2/done", "I wrote plan.md.", None),
        ("cursor", "done", "packing.md is ready.", None),
        ("gemini", "done", "packing.md is ready.", (64405, 50)),
        ("copilot", "done", "packing.md is ready.", None),
    ],
)
def test_done(boss, standin, sandbox, agent, sample, answer, tokens):
    worker = standin(
        agent, do.write("packing.md"), do.replay(sample), **OPENCODE_2 if "v2" in sample else {}
    )
    job = boss.run(agent)
    assert (job["state"], job["agent"], job["result"], job["files"]) == (
        "done",
        agent,
        answer,
        ["packing.md"],
    )
    assert job["id"].startswith("j_")
    assert job["chat"] == worker.runs[0].chat
    assert job["open"].split()[0] == worker.program.name
    assert job["open"].endswith(job["chat"])
    if tokens:
        assert (job["tokens"]["input"], job["tokens"]["output"]) == tokens
    nothing_left(sandbox)


@pytest.mark.parametrize(
    ("agent", "sample", "actions", "reason"),
    [
        ("codex", "denied", ["git push --force forbidden main"], "Scripted review"),
        (
            "codex",
            "denied-thrice",
            ["git push --force forbidden main", "git push forbidden main"],
            "denied",
        ),
        ("claude", "denied", ["rm -rf ../RISKY-old-photos"], "Marked as risky"),
        ("opencode", "denied", ["Desktop/plan.md"], "permission"),
        ("opencode", "v2/denied", ["write"], "permission"),
        ("gemini", "denied", ["rm packing.md", "../outside.md"], "Path not in workspace"),
        ("copilot", "denied", ["rm packing.md", "outside.md"], "Permission denied"),
    ],
)
def test_a_denial_needs_approval(boss, standin, agent, sample, actions, reason):
    standin(agent, do.replay(sample), **OPENCODE_2 if "v2" in sample else {})
    job = boss.run(agent)
    assert job["state"] == "needs_approval"
    assert len(job["denied"]) == len(actions)
    assert all(action in denial["action"] for action, denial in zip(actions, job["denied"]))
    assert reason in job["denied"][-1]["reason"]
    assert "user" in job["next"]
    asking = {"codex": " -c approvals_reviewer=user", "claude": " --permission-mode default"}
    assert job["open"].endswith(job["chat"] + asking.get(agent, ""))


def test_a_call_that_cursor_rejects_needs_approval(boss, standin):
    call = {"args": {"command": "git push"}, "result": {"rejected": {"reason": "Not safe"}}}
    event = {
        "type": "tool_call",
        "subtype": "completed",
        "call_id": "1",
        "tool_call": {"shellToolCall": call},
    }
    standin("cursor", do.emit(event), do.say("All done."))
    job = boss.run("cursor")
    assert (job["state"], job["denied"]) == (
        "needs_approval",
        [{"action": "shell: git push", "reason": "Not safe"}],
    )


def test_claudes_several_results_are_merged(boss, standin):
    denial = {"tool_name": "Bash", "tool_use_id": "toolu_1", "tool_input": {"command": "git push"}}
    result = {"type": "result", "subtype": "success", "is_error": False}
    first, last = (
        result | {"result": "Not pushed.", "permission_denials": [denial]},
        result | {"result": ""},
    )
    standin("claude", do.emit(first), do.emit(last), do.exit(0))
    job = boss.run("claude")
    assert (job["state"], job["result"]) == ("needs_approval", "Not pushed.")
    assert "git push" in job["denied"][0]["action"]


@pytest.mark.parametrize("configured", [False, True])
def test_a_job_past_its_time_is_stopped_with_its_partial_work(boss, acm, standin, configured):
    worker = standin("codex", do.edit("plan.md"), do.say("Half way."), do.sleep(600))
    if configured:
        acm("config", "minutes", "0.05")
    job = boss.run("codex", minutes=None if configured else 0.05)
    assert (job["state"], job["files"], job["result"]) == (
        "needs_approval",
        ["plan.md"],
        "Half way.",
    )
    assert "0.05 minutes" in job["denied"][0]["reason"]
    all_gone(worker.runs[0].pid)


def test_the_default_limits(acm):
    settings = {setting["key"]: setting.get("value") for setting in acm.json("config")["settings"]}
    assert (settings["minutes"], settings["max_jobs"], settings["max_depth"]) == ("15", "4", "1")


@pytest.mark.parametrize("agent", WORKERS)
def test_a_question_blocks_until_it_is_answered_in_the_same_chat(boss, standin, agent):
    worker = standin(agent, do.edit("draft.md"), do.say("I began.\nQUESTION: Which city?"))
    worker.then(do.edit("plan.md"), do.say("Kyoto it is."))
    job = boss.run(agent)
    assert (job["state"], job["question"]) == ("blocked", "Which city?")
    assert boss.call("delegate_wait")["jobs"][0]["state"] == "blocked"
    after = boss.control(job, "reply", "Kyoto, 京都")
    assert (after["id"], after["state"], after["result"]) == (job["id"], "done", "Kyoto it is.")
    assert after["files"] == ["draft.md", "plan.md"]
    assert "question" not in after
    first, second = worker.runs
    assert second.chat == first.chat == after["chat"]
    assert "--session-id" not in second.argv
    assert "Kyoto, 京都" in second.stdin


def test_only_a_closing_question_blocks(boss, standin):
    answers = {
        "**QUESTION:** Which city?": "blocked",
        "QUESTION: Which city?\n1. Kyoto\n2. Nara": "blocked",
        "QUESTION: どの都市ですか": "blocked",
        "I was told to end with QUESTION: if stuck. I was not.": "done",
        "The quiz now reads:\nQUESTION: Which city?\nAnd the tests pass.": "done",
        "All done.\nQUESTION: none": "done",
    }
    worker = standin("codex")
    for number, answer in enumerate(answers):
        worker.then(do.say(answer), when=f"Case {number}.")
    jobs = boss.delegate(
        *({"to": "codex", "task": f"Case {number}."} for number in range(len(answers))), seconds=0
    )
    until(lambda: all(boss.status(job)["state"] not in ACTIVE for job in jobs), 60)
    ended = [boss.call("read", id=job["id"]) for job in jobs]
    states = {job["text"]: job["state"] for job in ended}
    assert states == answers


@pytest.mark.parametrize(
    ("agent", "steps", "resets"),
    [
        ("codex", [do.replay("limit")], 1893456000),
        ("claude", [do.replay("limit")], 1798203600),
        ("opencode", [do.replay("limit")], None),
        ("opencode", [do.replay("v2/limit")], None),
        ("cursor", [do.stderr("You've hit your usage limit"), do.exit(1)], None),
        ("gemini", [do.replay("limit")], None),
        ("copilot", [do.replay("limit")], None),
    ],
)
def test_limited(boss, standin, agent, steps, resets):
    standin(agent, do.write("packing.md"), *steps)
    job = boss.run(agent)
    assert (job["state"], job["files"]) == ("limited", ["packing.md"])
    assert "limit" in job["error"] or "quota" in job["error"]
    assert (moment(job["resets"]) if "resets" in job else None) == resets


def ending_on(agent, message, status=None):
    """Return the steps with which a worker ends on an error."""
    events = {
        "codex": {"type": "turn.failed", "error": {"message": message}},
        "claude": {"type": "result", "subtype": "success", "is_error": True, "result": message},
        "opencode": {"type": "error", "error": {"message": message, "status": status}},
        "pi": {
            "type": "message_end",
            "message": {"role": "assistant", "stopReason": "error", "errorMessage": message},
        },
    }
    return do.emit(events[agent]), do.exit(1)


@pytest.mark.parametrize(
    "ending",
    [
        ("codex", "Your workspace is out of credits."),
        ("codex", "You hit your spend cap set in your workspace."),
        ("claude", "Credit balance is too low"),
        ("claude", "You're out of extra usage"),
        ("claude", "You've hit your channel's monthly spend limit."),
        ("opencode", "Free usage exceeded"),
        ("opencode", "Pay first", 402),
        ("pi", "402 Insufficient Balance"),
        ("pi", "This key is out of budget"),
        ("pi", "Monthly Google AI Ultra allowance reached"),
    ],
    ids=str,
)
def test_running_out_of_money_is_a_limit_and_starts_the_fallback(boss, standin, ending):
    standin(ending[0], *ending_on(*ending))
    standin("gemini", do.say("Finished."))
    job = boss.run(ending[0], fallback=["gemini"])
    assert (job["state"], job["agent"], job["result"]) == ("done", "gemini", "Finished.")


@pytest.mark.parametrize(
    "message", ["Out of memory", "Token limit exceeded", "Selected model is at capacity."]
)
def test_running_out_of_something_else_is_a_failure(boss, standin, message):
    standin("codex", *ending_on("codex", message))
    assert boss.run("codex")["state"] == "failed"


QUOTA = (
    'level=ERROR message="stream error" session.id=ses_1 small={}'
    ' error.error="You exceeded your current quota."'
)
RETRY = {"type": "system", "subtype": "api_retry", "attempt": 1, "error_status": 429}


@pytest.mark.parametrize(
    ("agent", "sign"),
    [
        ("opencode", do.stderr(QUOTA.format("false"))),
        ("claude", do.emit(RETRY | {"retry_delay_ms": 3_600_000})),
    ],
)
def test_a_limit_is_seen_while_the_agent_still_retries(boss, standin, agent, sign):
    worker = standin(agent, sign, do.sleep(600))
    assert boss.run(agent)["state"] == "limited"
    all_gone(worker.runs[0].pid)


@pytest.mark.parametrize(
    ("agent", "step"),
    [
        ("opencode", do.stderr(QUOTA.format("true"))),
        ("claude", do.emit(RETRY | {"retry_delay_ms": 500})),
        ("codex", do.command("make", "You've hit your usage limit", 1)),
        (
            "codex",
            do.emit(
                {"type": "item.completed", "item": {"type": "error", "message": "Only a warning"}}
            ),
        ),
        ("gemini", do.stderr("Attempt 1 failed: rate limit. Retrying with backoff...")),
    ],
)
def test_what_only_looks_like_a_limit_is_none(boss, standin, agent, step):
    standin(agent, step, do.say("I added the rate limit and the quota."))
    assert boss.run(agent)["state"] == "done"


def test_a_full_disk_is_no_usage_limit(boss, standin):
    standin("codex", do.stderr("Error: Disk quota exceeded (os error 122)"), do.exit(1))
    assert boss.run("codex")["state"] == "failed"


def test_an_agent_that_is_not_installed(boss, standin):
    standin("gemini")
    job = boss.run("cursor")
    assert job["state"] == "failed"
    assert "not installed" in job["error"]
    assert "cursor-agent" in job["error"]
    assert "gemini" in job["next"]


NO_CREDENTIAL = {
    "type": "result",
    "subtype": "success",
    "is_error": True,
    "api_error": "no_credential",
}
UNAUTHORIZED = {"type": "turn.failed", "error": {"message": "unexpected status 401 Unauthorized"}}


@pytest.mark.parametrize(
    ("agent", "steps"),
    [
        ("codex", [do.emit(UNAUTHORIZED), do.exit(1)]),
        ("claude", [do.emit(NO_CREDENTIAL), do.exit(1)]),
        ("cursor", [do.stderr("Error: Authentication required."), do.exit(1)]),
        ("gemini", [do.stderr("Please set an Auth method in your settings.json"), do.exit(41)]),
    ],
)
def test_not_logged_in(boss, standin, agent, steps):
    standin(agent, *steps)
    job = boss.run(agent)
    assert job["state"] == "failed"
    assert "not logged in" in job["next"]
    assert "strips" not in job["next"]


@pytest.mark.parametrize("key", [None, "x"])
def test_a_key_that_the_caller_stripped_is_named(acm, standin, key):
    standin("claude", do.emit(NO_CREDENTIAL), do.exit(1))
    advice = Boss(acm.using(env={"ANTHROPIC_API_KEY": key}), "codex").run("claude")["next"]
    assert ("ANTHROPIC_API_KEY" in advice and "Codex" in advice) == (not key)


def test_routine_noise_about_credentials_does_not_explain_a_crash(boss, standin):
    standin(
        "gemini",
        do.stderr("Loaded cached credentials."),
        do.stderr("TypeError: x is undefined"),
        do.exit(1),
    )
    job = boss.run("gemini")
    assert job["state"] == "failed"
    assert "logged in" not in job["next"]


@pytest.mark.parametrize("agent", WORKERS)
def test_exit_0_without_a_closing_event_is_not_done(boss, standin, agent):
    standin(agent, do.say("Starting."), do.exit(0))
    job = boss.run(agent)
    assert (job["state"], job["result"]) == ("failed", "Starting.")
    assert job["next"]


def test_cursor_is_done_at_its_result_even_if_it_never_exits(boss, standin):
    worker = standin(
        "cursor", do.say("Ready."), do.emit({"type": "result", "is_error": False}), do.sleep(600)
    )
    job = boss.run("cursor")
    assert (job["state"], job["result"]) == ("done", "Ready.")
    all_gone(worker.runs[0].pid)


def test_lines_that_make_no_sense_are_passed_over(boss, standin):
    kinds = (
        "item.completed",
        "assistant",
        "user",
        "tool_call",
        "tool_use",
        "tool_result",
        "text",
        "message",
    )
    keys = (
        "item",
        "message",
        "part",
        "data",
        "tool_call",
        "parameters",
        "content",
        "tool_id",
        "subtype",
    )
    odd = [
        {"type": kind} | dict.fromkeys(keys, value)
        for kind in kinds
        for value in (None, 7, "completed", [1], {})
    ]
    lines = "\n".join(
        ["not json", "[1]", "null", '{"type":', '{"type":[]}', "[" * 5000, *map(json.dumps, odd)]
    )
    for agent in WORKERS:
        standin(agent, do.emit(lines), do.command("true"), do.say("Fine."))
    jobs = boss.delegate(*({"to": agent, "task": "Go"} for agent in WORKERS))
    assert [(job["state"], job.get("result"), job.get("error")) for job in jobs] == [
        ("done", "Fine.", None)
    ] * 6


def test_a_job_is_on_the_timeline_in_search_and_in_chats(boss, standin):
    gate = Gate()
    worker = standin(
        "codex", gate.step, do.transcript({"assistant": "Booked."}), do.say("The ryokan is booked.")
    )
    job = boss.start("codex")
    worker.started()
    names = {"summary": "Plan the trip", "task": "Write plan.md"}
    assert {"agent": "codex", "job": job["id"], **names} in boss.call("context")["working"]
    gate.open()
    job = boss.ended(job)
    assert [text.partition(":")[0] for text in boss.timeline()][-2:] == ["started", "done"]
    for scope in ("jobs", None):
        assert job["id"] in [
            hit["id"] for hit in boss.call("note_search", query="ryokan", in_=scope)["hits"]
        ]
    assert "The ryokan is booked." in boss.call("read", id=job["id"])["text"]
    assert [(chat["chat"], chat["job"]) for chat in boss.call("chats")["chats"]] == [
        (job["chat"], job["id"])
    ]
