"""Jobs that Kilo and pi work on."""

import json

import pytest

from support import standin as do
from support.jobs import Boss, all_gone

both = pytest.mark.parametrize("agent", ["kilo", "pi"])


@pytest.fixture
def boss(acm):
    return Boss(acm)


def option(run, name):
    return run.argv[run.argv.index(name) + 1]


@pytest.mark.parametrize(
    ("agent", "answer", "opens"),
    [
        ("kilo", "I wrote plan.md with three days.", "kilo --session"),
        ("pi", "The list is in packing.md.", "pi --session"),
    ],
)
def test_a_job_that_is_done(boss, standin, agent, answer, opens):
    worker = standin(agent, do.write("packing.md"), do.replay("done"))
    job = boss.run(agent, "Pack for 京都")
    (run,) = worker.runs
    assert (job["state"], job["agent"], job["result"]) == ("done", agent, answer)
    assert job["files"] == ["packing.md"]
    assert (job["chat"], job["open"]) == (run.chat, f"{opens} {run.chat}")
    assert "Pack for 京都" in run.stdin
    assert "Pack for 京都" not in " ".join(run.argv)
    if agent == "pi":  # five calls and an answer, though its stream repeats each message
        assert job["tokens"] == {"input": 600, "output": 60}


def test_pi_is_limited_though_it_exits_with_success(boss, standin):
    standin("pi", do.write("packing.md"), do.replay("limit"))
    job = boss.run("pi")
    assert (job["state"], job["files"]) == ("limited", ["packing.md"])
    assert "You exceeded your current quota." in job["error"]


def test_pi_has_failed_after_another_error_though_it_exits_with_success(boss, standin):
    error = {"role": "assistant", "content": [], "stopReason": "error", "errorMessage": "401: No"}
    standin("pi", do.say("I will begin."), do.emit({"type": "message_end", "message": error}))
    job = boss.run("pi")
    assert job["state"] == "failed"
    assert "401: No" in job["error"]


def test_kilos_limit_is_seen_while_it_still_retries_and_is_not_opencodes(boss, standin):
    logged = 'level=ERROR message="stream error" error.error="You exceeded your current quota."'
    worker = standin("kilo", do.stderr(logged), do.sleep(600))
    assert boss.run("kilo")["state"] == "limited"
    assert "--print-logs" in worker.runs[0].argv
    all_gone(worker.runs[0].pid)
    limited = json.dumps(boss.call("context")["limited"])
    assert "kilo" in limited
    assert "opencode" not in limited


@both
def test_a_reply_goes_to_the_same_chat(boss, standin, agent):
    worker = standin(agent, do.edit("draft.md"), do.say("I began.\nQUESTION: Which city?"))
    worker.then(do.edit("plan.md"), do.say("Kyoto it is."))
    job = boss.run(agent)
    assert (job["state"], job["question"]) == ("blocked", "Which city?")
    after = boss.control(job, "reply", "Kyoto, 京都")
    assert (after["state"], after["result"]) == ("done", "Kyoto it is.")
    assert after["files"] == ["draft.md", "plan.md"]
    first, second = worker.runs
    assert second.chat == first.chat == after["chat"]
    assert "Kyoto, 京都" in second.stdin
    if agent == "pi":  # the same line makes a chat and follows it up
        assert first.argv == second.argv == ["-p", "--mode", "json", "--session-id", first.chat]


def test_a_read_only_pi_has_only_tools_that_read_and_acms(boss, standin):
    worker = standin("pi")
    boss.run("pi", read_only=True, model="sonnet:high")
    (run,) = worker.runs
    assert set(option(run, "--tools").split(",")) == {"read", "grep", "find", "ls", "mcp__acm__*"}
    assert option(run, "--model") == "sonnet:high"


def test_a_read_only_kilo_is_denied_edits_commands_and_sub_agents(boss, standin):
    worker = standin("kilo")
    boss.run("kilo", read_only=True)
    (run,) = worker.runs
    assert run.argv[:3] == ["run", "--format", "json"]
    assert "--standalone" not in run.argv  # OpenCode 2's, whatever Kilo's own version
    assert "OPENCODE_CONFIG_CONTENT" not in run.env
    config = json.loads(run.env["KILO_CONFIG_CONTENT"])
    rules = config["agent"][option(run, "--agent")]["permission"]
    assert [rules[tool] for tool in ("edit", "bash", "task")] == ["deny"] * 3
    server = config["mcp"]["acm"]["command"]
    assert server[server.index("--harness") + 1] == "kilo"
