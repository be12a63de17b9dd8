"""Corrections that leave one copy, pins, the user's own notes, and threads that stay unlisted."""

import re

import pytest

from support.chats import ClaudeChat, CodexChat
from support.repos import git, write
from support.sharing import CONTEXT, entry, hook, notes, remember, texts

# Corrections


@pytest.mark.parametrize("first", [{}, {"tier": "long"}, {"scope": "private"}], ids=str)
def test_saving_and_then_superseding_leaves_one_copy(acm, connect, first):
    codex = connect("codex")
    old = remember(acm, "Log with the stock logger")
    saved = codex.call("note_add", text="Log with structlog", **first)
    assert [note["id"] for note in saved["check"]] == [old]
    again = codex.call("note_add", text="Log with structlog", supersedes=old)
    assert "check" not in again
    assert codex.call("note_add", text="Log with structlog", supersedes=old) == again
    (note,) = notes(acm).values()
    assert (note["id"], note.get("tier")) == (again["id"], None)
    assert note.get("scope") == first.get("scope")


def test_another_clone_is_left_with_one_copy_too(acm, tmp_path):
    acm("share")
    old = remember(acm, "Log with the stock logger")
    remember(acm, "Log with structlog")
    remember(acm, "Log with structlog", "--supersedes", old)
    assert texts(acm.using(env={"ACM_HOME": tmp_path / "mate"})) == ["Log with structlog"]


def test_a_projects_correction_leaves_a_global_note_with_its_words(acm):
    everywhere = remember(acm, "Answer briefly", "--scope", "global")
    here = remember(acm, "Answer briefly", "--supersedes", remember(acm, "Answer at length"))
    assert set(notes(acm)) == {everywhere, here}


def test_a_person_is_told_only_that_notes_share_a_subject(acm):
    remember(acm, "The staging port is 80")
    for shown in (acm("note", "The staging port is 8080"), acm("tidy")):
        assert "On the same subject" in shown
        assert "contradict" not in shown


# A chat's start


def test_the_start_names_the_author_of_a_persons_note_in_plain_words(acm):
    note = remember(acm, "Answer briefly")
    assert f"- Answer briefly ({note}, the user)" in hook(acm, "start")


@pytest.fixture
def flood(connect):
    """Return a function that has an agent save more long notes than a chat's start can hold."""

    def flood():
        codex = connect("codex")
        for number in range(35):
            text = f"Finding {number}: " + "the ferry was late again, " * 4
            codex.call("note_add", text=text, tier="long")

    return flood


def test_a_pinned_note_is_long_and_outlasts_newer_ones(acm, connect, flood):
    codex = connect("codex")
    note = codex.call("note_add", text="Never deploy on Fridays")["id"]
    codex.call("note_mark", id=note, as_="pinned")
    flood()
    assert (notes(acm)[note].get("tier"), notes(acm)[note]["pinned"]) == (None, True)
    assert "Never deploy on Fridays" in hook(acm, "start")
    assert connect("claude").call("context")["notes"][0]["id"] == note
    acm("mark", note, "unpinned")
    assert "Fridays" not in hook(acm, "start")


def test_a_correction_keeps_the_pin_and_an_ended_note_takes_none(acm):
    old = remember(acm, "Never deploy on Fridays")
    acm("mark", old, "pinned")
    new = acm.json("note", "Never deploy at weekends", "--supersedes", old)["id"]
    assert notes(acm)[new]["pinned"]
    assert "replaced" in acm.run("mark", old, "pinned", code=1).stderr


def test_pinned_notes_fit_beside_all_else_and_too_many_are_pointed_out(acm, project, connect):
    for number in range(3):
        CodexChat(project, [{"user": f"Plan trip {number} " + "in detail " * 20}], "limit")
        connect("gemini").call("context", thread=f"Thread {number} " + "about ferries " * 5)
    pinned = [remember(acm, f"Rule {number}: " + "mind the gap, " * 40) for number in range(9)]
    warnings = [acm.json("mark", note, "pinned").get("problems") for note in pinned]
    assert warnings[:8] == [None] * 8
    assert "9 notes are pinned" in warnings[8][0]
    acm("mark", pinned.pop(), "unpinned")
    told = hook(acm, "start")
    assert [note for note in pinned if note not in told] == []
    assert len(told.encode()) <= 2000


def test_the_users_rules_outrank_an_agents_findings(acm, project, connect, flood):
    remember(acm, "Use tabs")
    chat = ClaudeChat(project, [{"user": "Remember: amounts are always integer cents."}])
    claude = connect("claude", chat.id)
    claude.call("note_add", text="Amounts are integer cents", tier="long")
    claude.call("note_add", text="The ledger test is flaky", tier="long")
    flood()
    told = hook(acm, "start")
    assert told.index("integer cents") < told.index("Use tabs") < told.index("Finding")
    assert "flaky" not in told


def test_a_repositorys_note_reaches_the_start_once_it_is_pinned(acm, project):
    write(project / CONTEXT, entry("Use tabs", pinned="cli"))
    assert "Use tabs" not in hook(acm, "start")
    acm("mark", *notes(acm), "pinned")
    assert "Use tabs" in hook(acm, "start")


# A person's name


def test_the_list_has_pins_first_and_says_what_share_would_change(acm, project):
    write(project / CONTEXT, "## Money\nAmounts are in cents\n")
    remember(acm, "An older note")
    acm("mark", remember(acm, "A newer note"), "pinned")
    listed = acm("notes")
    assert listed.index("A newer note") < listed.index("An older note")
    assert "`acm share`" in listed
    assert "New chats are now told the notes in that file" in acm("share")
    assert "`acm share`" not in acm("notes")


def test_a_persons_git_name_goes_into_the_shared_file(acm, project, tmp_path):
    git(project, "config", "user.name", "Équipe | Dev --> Team")
    acm("share")
    remember(acm, "Use tabs")
    remember(acm.using(env={"CLAUDECODE": 1}), "The build is slow")
    assert (project / CONTEXT).read_text().count("author: Équipe") == 1
    mate = acm.using(env={"ACM_HOME": tmp_path / "mate"})
    authors = [(note["by"], note.get("person")) for note in notes(mate).values()]
    assert authors == [("cli", "Équipe | Dev --> Team"), ("claude", None)]
    assert "· Équipe | Dev --> Team ·" in mate("notes")
    assert "2 notes" in mate()


def test_a_teammate_without_a_name_is_not_taken_for_the_reader(acm, project):
    write(project / CONTEXT, entry("Use tabs", agent="cli"))
    assert "· a person ·" in acm("notes")


# Threads


def test_a_note_or_a_printed_handoff_announces_no_thread(acm, project, connect):
    chat = CodexChat(project, [{"user": "Plan the trip"}])
    connect("gemini").call("note_add", text="The ferry is blue")
    remember(acm, "Use tabs")
    handoff = acm("resume", chat.id)
    assert "open_threads" not in connect("cursor").call("context")
    told = handoff + hook(acm, "start") + acm("context") + acm()
    assert not re.search(r"(?i)thread\b|\bt_", told.replace(str(project), ""))


def test_a_thread_is_announced_once_it_joins_two_chats(acm, project, connect):
    chat = CodexChat(project, [{"user": "Plan the trip"}])
    acm("resume", chat.id)
    thread = connect("claude").call("resume", chat=chat.id)["thread"]["id"]
    assert [one["id"] for one in acm.json("context")["open_threads"]] == [thread]


def test_marking_a_replaced_note_names_its_replacement(acm):
    old = remember(acm, "The port is 3000")
    new = remember(acm, "The port is 8080", "--supersedes", old)
    assert f"replaced by {new}" in acm.run("mark", old, "pinned", code=1).stderr
