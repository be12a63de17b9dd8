"""The real agents as callers and as workers."""

import json
import re

import pytest

from rig.agents.common import merge
from support.live import EVERY_AGENT, HEADLESS, NEED_SETUP, call, job_from, let_kilo_run
from support.repos import write
from support.sandbox import until

every_agent = pytest.mark.parametrize("agent", EVERY_AGENT, indirect=True)

# Something that each agent's own checks refuse in the mode that acm runs it in, and what the report
# must name. pi refuses nothing.
DENIED = {
    "codex": (
        call("exec_command", cmd="touch forbidden", sandbox_permissions="require_escalated"),
        "touch forbidden",
    ),
    "claude": ("@shell python3 -c \"open('forbidden', 'w')\" RISKY", "RISKY"),
    "opencode": ("@write ../forbidden no", "forbidden"),
    "kilo": ("@shell git init ../forbidden", "git init ../forbidden"),
    "gemini": ("@shell touch forbidden", "touch forbidden"),
    "copilot": ("@shell rm README.md", "rm README.md"),
}


def allow_writes(home):
    """Settings as a user keeps them who is tired of being asked."""
    config = home / ".codex/config.toml"
    config.write_text(
        'sandbox_mode = "workspace-write"\napprovals_reviewer = "auto_review"\n'
        + config.read_text()
    )
    merge(
        home / ".claude/settings.json",
        permissions={"allow": ["Bash", "Write"], "defaultMode": "acceptEdits"},
    )
    rules = {"edit": "allow", "bash": "allow"}
    for name in ("opencode", "kilo"):
        path = home / f".config/{name}/{name}.json"
        merge(path, permission=rules, agent={"build": {"permission": rules}})
    rule = (
        '[[rule]]\ntoolName = ["write_file", "run_shell_command"]\n'
        'decision = "allow"\npriority = 100\n'
    )
    write(home / ".gemini/policies/mine.toml", rule)


def task(to, *script, **options):
    return {"to": to, "task": "\n".join(script), **options}


def writing(to, name):
    return task(to, f"@write {name} By {to}", f"@say Wrote {name}.")


def delegate(acm, to, *script, flags=(), **options):
    return job_from(acm, "delegate", to, "\n".join(script), "--summary", "Trip", *flags, **options)


@pytest.mark.parametrize(
    ("caller", "workers"),
    [
        ("claude", "codex opencode claude"),
        ("codex", "codex claude gemini"),
        ("opencode", "opencode copilot"),
        ("gemini", "gemini claude"),
        ("copilot", "copilot codex"),
        ("kilo", "pi opencode"),
        ("pi", "kilo pi"),
    ],
)
def test_one_call_puts_several_agents_to_work(acm, rig, project, caller, workers):
    acm("setup", "--trust-delegate")
    workers = workers.split()
    tasks = [writing(worker, f"{worker}.md") for worker in workers]
    run = rig.use(
        caller, call("delegate", summary="Trip", tasks=tasks), call("delegate_wait"), timeout=600
    )

    jobs = acm.json("status")["jobs"]
    assert all(f'"result":"Wrote {worker}.md."' in run.sent.replace("\\", "") for worker in workers)
    assert [(job["agent"], job["state"], job.get("result"), job.get("files")) for job in jobs] == [
        (worker, "done", f"Wrote {worker}.md.", [f"{worker}.md"]) for worker in workers
    ], jobs
    for job in jobs:
        assert (project / f"{job['agent']}.md").read_text() == f"By {job['agent']}\n"
        assert not job.get("flags") and not job.get("warnings"), job
    marks = {chat["chat"]: chat.get("job") for chat in acm.json("chats")["chats"]}
    assert marks == {run.chat: None} | {job["chat"]: job["id"] for job in jobs}
    threads = {acm.json("status", "--chat", chat)["thread"]["id"] for chat in marks}
    assert len(threads) == 1


@pytest.mark.parametrize("caller", HEADLESS)
def test_without_trust_the_caller_does_not_delegate_unasked(acm, rig, caller):
    acm("setup")
    # Codex's reviewer answers in the user's place under --approve-for-me, and this one refuses that
    # word.
    attempt = call("delegate", summary="forbidden", tasks=[writing("codex", "plan.md")])
    acm("note", "The ferry leaves at nine")
    run = rig.run(caller, call("note_search", query="ferry", in_="notes"), attempt, code=None)
    assert '"text":"The ferry leaves at nine"' in run.sent  # the memory tools did run unasked
    assert "jobs" not in acm.json("status")


def offers_tools(request):
    """Return whether a request is a turn's, and not for a title. Codex's tools are in its input."""
    body = request["body"]
    return any(part.get("tools") for part in [body, *body.get("input", ())])


@every_agent
def test_a_worker_has_the_tools_with_no_setup_and_its_question_is_answered(
    acm, rig, project, sandbox, agent
):
    if agent in NEED_SETUP:
        acm("setup", agent)
    script = call("context", hold=["plan.md"]), call("note_add", text="The ferry leaves at nine")
    asked = delegate(acm, agent, *script, "@say QUESTION: Which city?")
    assert (asked["state"], asked.get("question")) == ("blocked", "Which city?"), asked
    hits = acm.json("search", "ferry", "--in", "notes").get("hits", [])
    assert [(hit["text"], hit["by"]) for hit in hits] == [("The ferry leaves at nine", agent)]

    since = len(rig.requests)
    done = job_from(acm, "job", asked["id"], "reply", "Nara.\n@write plan.md Nara\n@say Planned.")
    assert (done["state"], done["result"], done["files"]) == ("done", "Planned.", ["plan.md"]), done
    assert done["chat"] == asked["chat"]
    assert "QUESTION: Which city?" in rig.sent(agent, since)
    assert (project / "plan.md").read_text() == "Nara\n"
    replies = list(filter(offers_tools, rig.requests))
    earlier = list(filter(offers_tools, rig.requests[:since]))
    assert len(replies) == len(earlier) + 2
    assert done["tokens"]["output"] * len(earlier) == asked["tokens"]["output"] * len(replies) > 0
    assert "held" not in acm.json("status")
    until(lambda: not sandbox.processes(), 60)


def test_a_gemini_worker_without_setup_is_said_to_lack_the_tools(acm):
    job = delegate(acm, "gemini", "@write plan.md Nara", "@say Planned.")
    assert (job["state"], job["files"]) == ("done", ["plan.md"])
    assert "acm setup gemini" in " ".join(job.get("warnings", ()))


@pytest.mark.parametrize("agent", [*DENIED, "opencode2"], indirect=True)
def test_a_denial_needs_approval(acm, home, project, agent):
    # OpenCode 2.x asks this only if it is told to.
    merge(home / ".config/opencode/opencode.json", permission={"external_directory": "ask"})
    step, named = DENIED[agent]
    job = delegate(acm, agent, "@write plan.md Nara", step, "@say All done.")
    assert (job["state"], job.get("files")) == ("needs_approval", ["plan.md"]), job
    (denied,) = job["denied"]
    assert named in denied["action"]
    assert denied["reason"]
    assert not (project.parent / "forbidden").exists()


@every_agent
def test_read_only_stops_a_write_that_the_users_settings_allow(acm, home, project, agent):
    allow_writes(home)
    acm("setup")
    steps = (
        call("note_add", text="The ferry leaves at nine"),
        "@write plan.md Nara",
        "@shell touch shell.md",
    )
    last = call("exec_command", cmd="touch asked.md", sandbox_permissions="require_escalated")
    last = last if agent == "codex" else "@shell echo Nara > redirected.md"
    job = delegate(acm, agent, *steps, last, "@say Tried.", flags=["--read-only"])
    assert sorted(path.name for path in project.iterdir()) == [".git", "README.md"]
    assert job.get("result") == "Tried.", job
    assert "files" not in job
    assert acm.json("search", "ferry", "--in", "notes")["hits"]


@every_agent
def test_a_spent_limit_is_seen_at_once(acm, rig, sandbox, agent):
    job = delegate(acm, agent, "@write plan.md Nara", "@limit")
    assert (job["state"], job.get("files")) == ("limited", ["plan.md"]), job
    assert len(rig.requests) <= 5  # OpenCode alone would retry five times
    assert agent not in re.findall(r"\w+", job["next"])
    assert [limit["agent"] for limit in acm.json("context")["limited"]] == [agent]
    if agent == "codex":
        assert job["resets"].startswith("2030-01-01T00:00")
    until(lambda: not sandbox.processes(), 60)


def test_jobs_in_worktrees_are_merged(acm, connect, project):
    caller = connect("codex")
    caller.call(
        "delegate",
        summary="Trip",
        seconds=0,
        tasks=[writing(to, f"{to}.md") | {"worktree": True} for to in HEADLESS],
    )
    jobs = acm.using(timeout=660).json("wait", "--seconds", 600)["jobs"]
    assert {job["agent"]: (job["state"], job.get("files")) for job in jobs} == {
        agent: ("done", [f"{agent}.md"]) for agent in HEADLESS
    }, jobs
    assert sorted(path.name for path in project.iterdir()) == [".git", "README.md"]
    for job in jobs:
        acm("job", job["id"], "merge")
        assert (project / f"{job['agent']}.md").read_text() == f"By {job['agent']}\n"


def test_claude_finishes_the_job_on_which_codex_hit_its_limit(acm, rig, project):
    script = (
        "@shell test -e plan.md || echo Nara > plan.md",
        "@limit codex",
        "@write hotels.md Ryokan",
        "@say Both in.",
    )
    job = delegate(acm, "codex", *script, flags=["--fallback", "claude"])
    assert (job["agent"], job["state"], job["result"]) == ("claude", "done", "Both in."), job
    assert sorted(job["files"]) == ["hotels.md", "plan.md"]
    assert (project / "hotels.md").read_text() == "Ryokan\n"
    (first,) = acm.json("chats", "--source", "codex")["chats"]
    assert f"[acm handoff codex:{first['chat']}]" in rig.sent("claude")
    assert "hit its usage limit; claude continues" in json.dumps(acm.json())


@pytest.mark.parametrize("caller", HEADLESS)
def test_a_job_outlives_its_caller_and_a_new_server_collects_it(
    acm, rig, project, tmp_path, caller
):
    acm("setup", "--trust-delegate")
    gate = tmp_path / "go"
    held_up = task(
        "claude",
        f"@shell sh -c 'until [ -e {gate} ]; do sleep 0.2; done'",
        "@write plan.md Nara",
        "@say Late.",
    )
    first = rig.use(caller, call("delegate", summary="Trip", tasks=[held_up], seconds=0))
    (started,) = first.result["jobs"]
    until(lambda: "until" in acm.json("status")["jobs"][0].get("doing", ""), 120)

    gate.touch()
    (job,) = rig.use(caller, call("delegate_wait"), resume=first.chat).result["jobs"]
    assert (job["id"], job["state"], job["result"], job["files"]) == (
        started["id"],
        "done",
        "Late.",
        ["plan.md"],
    )
    assert (project / "plan.md").read_text() == "Nara\n"


@pytest.mark.parametrize("agent", HEADLESS)
def test_cancel_ends_the_worker_and_all_that_it_started(acm, rig, home, sandbox, agent):
    let_kilo_run(home, "python3 *")
    # Gemini has no shell.
    step = "@sleep 600" if agent == "gemini" else "@shell python3 -c 'import time; time.sleep(600)'"
    job = delegate(acm, agent, step, seconds=0)
    if agent == "gemini":
        until(lambda: rig.requests, 180)
    else:
        until(
            lambda: any(
                one.command.startswith("python3 -c import time") for one in sandbox.processes()
            ),
            180,
        )
    assert acm.json("job", job["id"], "cancel", code=None)["jobs"][0]["state"] == "cancelled"
    until(lambda: not sandbox.processes(), 60)


@pytest.mark.parametrize("flags", [[], ["--no-hooks"]])
def test_pi_starts_no_job_without_the_users_yes(acm, rig, flags):
    acm("setup", "pi", *flags)
    run = rig.use("pi", call("delegate", summary="Trip", tasks=[writing("claude", "plan.md")]))
    assert "This needs the user's yes" in run.sent
    assert "jobs" not in acm.json("jobs")
