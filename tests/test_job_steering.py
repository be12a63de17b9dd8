"""A reply to a job that is at work, and an answer that ends in a plain question."""

import pytest

from support import standin as do
from support.hooks import HookedChat
from support.jobs import Boss, Gate
from support.sandbox import until

REPLY = 'Use "Nara",\n  not 京都: the key is password_field.'


@pytest.fixture
def boss(acm):
    return Boss(acm)


@pytest.fixture
def gate():
    return Gate()


def reply(boss, job, text=REPLY):
    return boss.call("job", id=job["id"], action="reply", text=text)


def at_work(boss, acm, agent):
    """Start a job. Return it, and its chat as the hooks see that."""
    job = boss.start(agent)
    return job, HookedChat(acm, agent, until(lambda: boss.status(job).get("chat")))


@pytest.mark.parametrize("agent", ["claude", "gemini", "copilot"])
def test_a_hook_passes_a_reply_on_word_for_word_and_once(boss, acm, standin, gate, agent):
    worker = standin(agent, gate.step)
    acm("setup", agent)
    job, chat = at_work(boss, acm, agent)
    assert chat.told("tool") == ""
    assert reply(boss, job)["delivery"] == "after_next_tool"
    reply(boss, job, "And be brief.")
    assert HookedChat(acm, agent).told("tool") == ""
    told = chat.told("tool")
    assert told.startswith("From acm")
    assert told.endswith(f"\n\n{REPLY}\n\nAnd be brief.")
    assert chat.told("tool") == ""
    gate.open()
    assert (boss.ended(job)["state"], len(worker.runs)) == ("done", 1)
    assert "The caller adds: And be brief." in acm("watch", job["id"])


def test_a_sub_agents_tool_leaves_the_reply_for_the_worker(boss, acm, standin, gate):
    standin("claude", gate.step)
    acm("setup", "claude")
    job, chat = at_work(boss, acm, "claude")
    reply(boss, job)
    assert chat.told("tool", agent_id="helper") == ""
    assert REPLY in chat.told("tool")


@pytest.mark.parametrize(
    ("agent", "setup", "text", "delivery"),
    [
        pytest.param("claude", "--no-hooks", REPLY, "next_turn", id="no hooks"),
        pytest.param("codex", "codex", REPLY, "next_turn", id="hooks not trusted"),
        pytest.param("cursor", "cursor", REPLY, "next_turn", id="hooks not known to reach it"),
        pytest.param("claude", "claude", "Nara. " * 400, "next_turn", id="too long"),
        pytest.param("claude", "claude", REPLY, "after_next_tool", id="no further tool"),
    ],
)
def test_otherwise_it_is_the_next_turn(boss, acm, standin, gate, agent, setup, text, delivery):
    worker = standin(agent, do.edit("plan.md"), gate.step, do.say("Kyoto."))
    worker.then(do.edit("nara.md"), do.say("Nara."))
    acm("setup", setup)
    job, chat = at_work(boss, acm, agent)
    result = reply(boss, job, text)
    assert (result["delivery"], result["jobs"][0]["state"]) == (delivery, "running")
    assert "next turn" in result["next"]
    assert ("acm doctor" in result["next"]) == (setup in ("--no-hooks", "codex"))
    if agent == "cursor" or len(text) > 2000:
        assert chat.told("tool") == ""
    gate.open()
    job = boss.ended(job)
    assert (job["result"], job["files"]) == ("Nara.", ["plan.md", "nara.md"])
    assert "warnings" not in job or agent == "cursor"
    first, second = worker.runs
    assert second.chat == first.chat
    assert text in second.stdin


def test_a_queued_job_gets_it_in_its_brief(boss, acm, standin, gate):
    acm("config", "max_jobs", "1")
    worker = standin("codex", gate.step)
    boss.start("codex")
    job = boss.start("codex")
    assert reply(boss, job)["delivery"] == "at_start"
    gate.open()
    boss.ended(job)
    assert [run.stdin.count(REPLY) for run in worker.runs] == [0, 1]
    assert "## Task" in worker.runs[1].stdin


def test_a_fallback_gets_it_too(boss, acm, standin, gate):
    worker = standin("codex", gate.step, do.replay("limit"))
    successor = standin("claude")
    job = boss.start("codex", fallback=["claude"])
    worker.started()
    reply(boss, job)
    gate.open()
    boss.ended(job)
    assert [run.stdin.count(REPLY) for run in successor.runs] == [1]


@pytest.mark.parametrize("ending", ["needs_approval", "cancelled"])
def test_a_reply_hides_no_trouble_and_is_not_lost(boss, acm, standin, gate, ending):
    worker = standin("codex", gate.step, do.replay("denied")).then(do.say("Done."))
    job, _ = at_work(boss, acm, "codex")
    reply(boss, job)
    if ending == "cancelled":
        job = boss.control(job, "cancel")
    else:
        gate.open()
        job = boss.ended(job)
    assert (job["state"], len(worker.runs)) == (ending, 1)
    assert "before it heard" in job["warnings"][0]
    assert "warnings" not in boss.control(job, "reply", "Go on")
    assert f"{REPLY}\n\nGo on" in worker.runs[1].stdin


def test_a_person_is_told_which_too(acm, standin, gate):
    worker = standin("codex", gate.step)
    (job,) = acm.json("delegate", "codex", "Plan", "--seconds", 0)["jobs"]
    worker.started()
    said = acm("job", job["id"], "reply", "Nara")
    assert "as its next turn" in said
    assert "acm wait" in said


# Plain questions

QUESTIONS = [
    "I looked at the plan.\n\nShould it be Kyoto or Nara?",
    "**Which city do you mean?**\n\n1. Kyoto\n2. Nara",
    "Shall I use trains? Let me know.",
    "どの都市にしますか？",
    "I need to know:\n- which city?",
]
STATEMENTS = [
    "Why was it slow? The index was missing.\n\nNothing needs to change.",
    "The pattern is `colou?r?`",
    'The prompt already reads "Are you sure?"',
    "## What changed?\n- Nothing",
    "See https://example.com/?q=ferry",
]


@pytest.mark.parametrize("answer", QUESTIONS + STATEMENTS)
def test_a_plain_question_before_any_work_blocks(boss, standin, answer):
    standin("codex", do.say(answer))
    job = boss.run("codex")
    if answer in QUESTIONS:
        assert job["state"] == "blocked"
        assert answer.endswith(job["question"])
    else:
        assert (job["state"], job["flags"]) == ("done", ["It changed nothing."])


@pytest.mark.parametrize(
    ("step", "read_only"), [(do.run("echo Nara > plan.md"), False), (do.say("Read it."), True)]
)
def test_after_work_it_is_flagged(boss, standin, step, read_only):
    standin("codex", step, do.say("It is in.\nShall I book the hotel too?"))
    job = boss.run("codex", read_only=read_only)
    assert job["state"] == "done"
    assert job["flags"] == ["Its answer ends in a question: Shall I book the hotel too?"]
