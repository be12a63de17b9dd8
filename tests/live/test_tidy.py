"""tidy --with a real agent: it may add notes, and only proposes to end them."""

import pytest

from rig import script
from support.live import HEADLESS, NEED_SETUP, call, job_from

RULE = "Never book a night bus."


@pytest.mark.parametrize("agent", HEADLESS)
def test_a_distilled_note_cites_its_message_and_a_retraction_waits_for_review(
    acm, rig, monkeypatch, agent
):
    acm("setup", *NEED_SETUP)
    chat = rig.run("claude", RULE).chat
    old = acm.json("note", "The ferry leaves at nine", "--tier", "long")["id"]
    # acm writes this prompt, so the model is given its script apart.
    lines = [
        call("note_add", text="No night buses", sources=[f"{chat}#1"]),
        call("note_add", text="No trains either", sources=[f"{chat}#99"]),
        call("note_mark", id=old, as_="retracted", reason="The timetable changed"),
        "@say Tidied.",
    ]
    monkeypatch.setitem(script.ANSWERS, "Tidy this project's shared memory", "\n".join(lines))

    since = len(rig.requests)
    job = job_from(acm, "tidy", "--with", agent)
    assert (job["state"], job.get("result")) == ("done", "Tidied."), job
    assert f"{chat}#1 (user):\n    {RULE}" in rig.sent(agent, since)

    notes = {note["text"]: note["id"] for note in acm.json("notes")["notes"]}
    assert notes.keys() == {"The ferry leaves at nine", "No night buses"}
    note = acm.json("read", notes["No night buses"])
    assert (note["by"], note["tier"]) == (agent, "long")
    assert note["sources"] == [{"id": f"{chat}#1", "role": "user", "text": RULE}]

    (proposal,) = acm.json("review")["proposals"]
    assert (proposal["action"], proposal["by"], proposal["notes"][0]["id"]) == (
        "retract",
        agent,
        old,
    )
    assert (job["notes"], job["proposals"]) == ([note["id"]], [proposal["id"]])
    acm("review", proposal["id"], "accept")
    assert [note["text"] for note in acm.json("notes")["notes"]] == ["No night buses"]


def test_gemini_cannot_tidy_before_setup(acm, rig):
    rig.run("claude", RULE)
    assert "acm setup gemini" in acm.run("tidy", "--with", "gemini", code=1).stderr
    assert not rig.sent("gemini")
