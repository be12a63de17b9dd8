"""The real agents as workers that are verified, that review, and that are steered."""

import os
import re

import pytest

from rig import script
from rig.agents.common import merge
from support.live import EVERY_AGENT, call, job_from, let_kilo_run
from support.repos import commit, write
from support.sandbox import until
from support.terminal import READY, TRUST_QUESTION, Terminal

every_agent = pytest.mark.parametrize("agent", EVERY_AGENT, indirect=True)
CHECK = "sh check.sh"
RUN = f"@shell {CHECK}"
RIGHT = "@write plan.md Nara"
WRONG = "@write plan.md Kyoto"


@pytest.fixture
def checked(project):
    """Give the project a check that passes once plan.md says Nara. Another folder's always does."""
    check = "grep -q Nara plan.md || { echo '1 failed'; exit 3; }\n"
    commit(project, {"check.sh": check, "docs/check.sh": "true\n"})


def delegate(acm, to, *steps, flags=("--verify", CHECK), **options):
    return job_from(acm, "delegate", to, "\n".join(steps), "--summary", "Trip", *flags, **options)


def reason(job):
    assert (job["state"], job["verified"]) == ("done", False), job
    return job["unverified"]["reason"]


@pytest.mark.parametrize("agent", [one for one in EVERY_AGENT if one != "gemini"], indirect=True)
def test_a_worker_that_is_sent_back_for_a_failure_is_verified_once_it_passes(
    acm, rig, home, checked, monkeypatch, agent
):
    let_kilo_run(home, CHECK)
    monkeypatch.setitem(script.ANSWERS, "exited with 3", f"{RIGHT}\n{RUN}\n@say Mended.")
    job = delegate(acm, agent, "@write draft.md Kyoto", RUN, "@say It passes.")
    assert (job["state"], job["verified"]) == ("done", True), job
    assert job["result"].endswith("Mended.")
    assert re.search(r"Its output ended\n```\n[^`]*1 failed", rig.sent(agent))


@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_only_a_pass_after_the_last_edit_is_verified(acm, project, checked, agent):
    assert delegate(acm, agent, RIGHT, RUN, "@say Done.")["verified"] is True
    edited = delegate(acm, agent, RUN, "@write hotel.md Ryokan", "@say Done.")
    assert "hotel.md changed" in reason(edited)
    (project / "plan.md").unlink()
    piped = delegate(acm, agent, WRONG, f"{RUN} | tail -1", "@say Done.")
    assert "piped" in reason(piped)
    assert (piped["commands"][0]["exit"], piped["unverified"]["output"]) == (0, "1 failed")
    assert "not run" in reason(delegate(acm, agent, f"@say I ran {CHECK}, and it passed."))


def test_a_run_in_another_folder_is_not_verified(acm, project, checked):
    by_codex = delegate(acm, "codex", call("exec_command", cmd=CHECK, workdir=project / "docs"))
    by_claude = delegate(acm, "claude", "@shell cd docs", RUN)
    assert all(str(project / "docs") in reason(job) for job in (by_codex, by_claude))


def test_what_claude_calls_no_error_need_not_be_a_pass(acm, checked):
    in_background = call("Bash", command=CHECK, run_in_background=True)
    assert "not known" in reason(delegate(acm, "claude", in_background, "@say Done."))
    search = "grep Nara README.md"
    job = delegate(acm, "claude", f"@shell {search}", "@say Done.", flags=["--verify", search])
    assert "exited with 1" in reason(job)


def reading(agent, path):
    """Return the step with which an agent reads a file."""
    return {
        "codex": f"@shell cat {path}",
        "claude": call("Read", file_path=path),
        "gemini": call("read_file", file_path=path),
        "copilot": call("view", path=path, view_range=[200, 220]),
        "pi": call("read", path=path),
    }.get(agent, call("read", filePath=path, path=path))


@every_agent
def test_a_reviewer_can_read_a_long_diff(acm, rig, project, state, monkeypatch, agent):
    lines = [f"sailing {number} leaves from the pier" for number in range(800)]
    write(project / "times.md", "\n".join(lines))
    acm("setup", agent)

    def learn_the_path():
        (path,) = (state / "jobs").glob("*/*.diff")
        monkeypatch.setitem(script.ANSWERS, "It is long", f"{reading(agent, path)}\n@say Read.")

    script.MEANWHILE.append(learn_the_path)
    job = delegate(acm, agent, "@meanwhile", "@say Soon.", flags=["--review"])
    assert "+sailing 205 " not in rig.sent(agent)
    job = job_from(acm, "job", job["id"], "reply", "It is long, so read it.")
    assert (job["state"], job["result"]) == ("done", "Read."), job
    assert "+sailing 205 " in rig.sent(agent)


@pytest.mark.parametrize(
    ("caller", "builder", "reviewer"), [("claude", "codex", "claude"), ("codex", "claude", "codex")]
)
def test_a_chat_has_one_agent_build_and_another_review(
    acm, rig, project, caller, builder, reviewer
):
    acm("setup", "--trust-delegate")
    task = {
        "to": builder,
        "task": "Plan a day.\n@write plan.md Nara\n@say Built.",
        "worktree": True,
    }
    first = rig.use(caller, call("delegate", summary="Plan", tasks=[task], seconds=0))
    (built,) = first.result["jobs"]

    def then(tool, **arguments):
        steps = call(tool, **arguments), call("delegate_wait"), "@say Told."
        rig.use(caller, *steps, resume=first.chat, timeout=400)
        return acm.json("status")["jobs"]

    task = {"to": reviewer, "task": "@say It lacks a hotel.", "review": built["id"]}
    _, review = then("delegate", summary="Review", tasks=[task])
    assert review["state"] == "done", review
    assert re.search(r"(?s)> Plan a day\..*\n\+Nara\n", rig.sent(reviewer))
    assert f"worktrees/{built['id']}" in review["open"]

    since = len(rig.requests)
    then("job", id=built["id"], action="reply", text=f"{review['id']}\n@write hotel.md Ryokan")
    assert "> It lacks a hotel." in rig.sent(builder, since)
    assert not (project / "plan.md").exists()
    then("job", id=built["id"], action="merge")
    assert [(project / name).read_text() for name in ("plan.md", "hotel.md")] == [
        "Nara\n",
        "Ryokan\n",
    ]


@every_agent
def test_a_worker_hears_a_reply_in_the_middle_of_its_turn(acm, rig, hooked, agent):
    words = "Book the ryokan by the river."
    told = []

    def reply():
        (job,) = acm.json("jobs")["jobs"]
        told.append(acm.json("job", job["id"], "reply", words)["delivery"])

    script.MEANWHILE.append(reply)
    steps = "@write a.md A", "@meanwhile", "@write b.md B", "@write c.md C", "@say Written."
    job = delegate(acm, agent, *steps, flags=["--worktree"])
    assert (job["state"], job["result"], told) == ("done", "Written.", ["after_next_tool"]), job
    assert rig.count(words) == 1
    assert "The caller replies" not in rig.sent(agent)


DENIED = {
    "claude": ("@shell python3 -c \"open('RISKY', 'w')\"", "RISKY", "Do you want to proceed?"),
    "codex": (
        call("exec_command", cmd="touch forbidden", sandbox_permissions="require_escalated"),
        "forbidden",
        "Would you like to run",
    ),
    "copilot": ("@shell rm README.md", "README.md", "Do you want to run"),
    "gemini": ("@shell touch forbidden", "forbidden", "Allow execution"),
    "opencode": ("@write ../forbidden no", "../forbidden", "Permission required"),
}


@pytest.mark.parametrize("agent", DENIED)
def test_a_denied_step_is_opened_from_its_pane_and_approved_there(
    acm, home, project, monkeypatch, agent
):
    step, changed, question = DENIED[agent]
    was_there = (project / changed).exists()
    merge(home / ".claude.json", projects={str(project): {"hasTrustDialogAccepted": True}})
    acm("config", "panes", "tmux")
    job = delegate(acm, agent, step, "@say Denied.", flags=[])
    assert job["state"] == "needs_approval", job

    user = Terminal("acm")
    try:
        user.wait_for("Press Enter to open this chat")
        user.tmux("send-keys", "Enter")
        if trust := (TRUST_QUESTION | {"gemini": "Do you trust the files"}).get(agent):
            user.answer(trust, "Enter")
        user.wait_for("ctrl+p commands" if agent == "opencode" else READY[agent])
        user.wait_for_keyboard()
        monkeypatch.setitem(script.ANSWERS, "Try it again", f"{step}\n@say Approved at last.")
        user.submit("Try it again")
        user.wait_for(question)
        assert (project / changed).exists() == was_there
        user.answer(question, "Enter")
        user.wait_for("Approved at last.")
        user.leave(agent)
        until(lambda: acm.json("jobs")["jobs"][0]["state"] == "done", 60)
    finally:
        print(user.screen())
    (job,) = acm.json("status")["jobs"]
    assert (project / changed).exists() != was_there
    assert job["result"] == "Approved at last."
    assert [os.path.basename(path) for path in job["files"]] == [os.path.basename(changed)]
