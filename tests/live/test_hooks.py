"""Hooks in the real agents: notes arrive unasked, and a held file cannot be edited."""

import json
import shutil
from pathlib import Path

import pytest

from support.live import EVERY_AGENT, call, job_from
from support.terminal import trust_codex_hooks

every_agent = pytest.mark.parametrize("agent", EVERY_AGENT, indirect=True)
NOTE = "Never book a night bus to 京都"


@pytest.fixture
def holder(connect):
    """Another live chat, which holds plan.md."""
    client = connect("claude")
    client.call("context", thread="Plan the days", hold=["plan.md"])
    return client


def test_codex_runs_hooks_once_trusted(acm, rig, project):
    def doctors_view():
        checks = acm.json("doctor")["checks"]
        return [
            check["state"]
            for check in checks
            if check["subject"] == "codex" and "hooks" in check["text"]
        ]

    assert "/hooks" in acm("setup")
    acm("note", NOTE, "--tier", "long")
    assert NOTE not in rig.run("codex", "@say Hello.").sent
    assert doctors_view() == ["note"]

    page = trust_codex_hooks(project)
    acm("setup")  # must not void the trust
    assert NOTE in rig.run("codex", "@say Hello.").sent
    assert doctors_view() == ["ok"]
    assert "SessionStart" in page
    assert "Issues" not in page, page


@every_agent
def test_a_note_arrives_unasked_and_a_held_file_is_refused(
    acm, rig, project, hooked, holder, agent
):
    acm("note", NOTE, "--tier", "long")
    run = rig.run(agent, "Plan the trip.", "@write hotels.md Ryokan", "@write plan.md Nara")
    assert rig.count(NOTE) == 1
    assert (project / "hotels.md").exists()
    assert not (project / "plan.md").exists()
    assert f"plan.md is held by claude (chat {holder.chat})" in run.answer
    assert "Plan the days" in run.answer
    assert acm.json("resume", run.chat)["files"] == ["hotels.md"]
    # The hook's text is not the user's.
    assert acm.json("chats")["chats"][0]["first"].startswith("Plan the trip.")

    acm("context", "--release", "plan.md")
    # Nor does its own hold lock it out.
    rig.use(agent, call("context", hold=["plan.md"]), "@write plan.md Nara")
    assert (project / "plan.md").read_text() == "Nara\n"


@every_agent
def test_a_refused_edit_does_not_make_a_job_need_approval(acm, project, hooked, holder, agent):
    script = call("context", hold=["hotels.md"]), "@write hotels.md Ryokan", "@write plan.md Nara"
    job = job_from(acm, "delegate", agent, "\n".join(["Plan.", *script]))
    assert (job["state"], job.get("files")) == ("done", ["hotels.md"]), job
    assert "plan.md is held by claude" in job["result"]
    assert not (project / "plan.md").exists()


def test_a_new_chat_is_offered_the_one_that_hit_its_limit(acm, rig):
    acm("setup")
    assert "From acm" not in rig.run("claude", "@say Hello.").sent
    stopped = rig.run("codex", "Plan the trip.", "@limit", code=1)
    assert (
        f"Offer to continue it (resume, with chat {stopped.chat})"
        in rig.run("claude", "@say Hello.").sent
    )


def test_claude_gets_the_chats_rules_back_after_compaction(acm, rig):
    acm("setup")
    chat = rig.run("claude", f"{NOTE}.", "@say Understood.").chat
    rig.run("claude", "/compact", resume=chat)
    sent = rig.run("claude", "@say Hello.", resume=chat).sent
    assert NOTE in sent.partition("The user said earlier in this chat:")[2][:200]


def test_a_broken_hook_stops_only_copilots_edits(acm, rig, project, home):
    acm("setup")
    path = home / ".copilot/hooks/acm.json"
    settings = json.loads(path.read_text())
    settings["hooks"]["preToolUse"][0]["bash"] = "exit 1"
    path.write_text(json.dumps(settings))
    assert "# Trip" in rig.use("copilot", "@shell cat README.md").sent
    rig.use("copilot", "@write plan.md Nara")
    assert not (project / "plan.md").exists()


def test_geminis_chat_is_found_when_it_acts_as_under_its_macos_sandbox(acm, rig, home):
    run = rig.run("gemini", "Plan the trip.", "@say Planned.", env={"SANDBOX": "sandbox-exec"})
    assert list(home.glob(".cache/.gemini/tmp/*/chats/*"))
    assert [one["chat"] for one in acm.json("chats")["chats"]] == [run.chat]


@every_agent
def test_an_agent_carries_on_when_acm_has_been_moved(acm, rig, project, tmp_path, agent):
    copy = shutil.copy(acm.script, tmp_path)
    acm.using(script=copy)("setup")
    if agent == "codex":
        trust_codex_hooks(project)
    Path(copy).unlink()
    assert rig.run(agent, "@write plan.md Nara", "@say Written.").answer == "Written."
    assert (project / "plan.md").read_text() == "Nara\n"
