"""Upkeep: `tidy` by rules, `tidy --with` an agent, `review`, and distilling when a chat ends."""

import json
import os
import time

import pytest

from support import standin as do
from support.chats import ClaudeChat
from support.jobs import Boss, Gate, nothing_left, runs_acm
from support.repos import snapshot, write
from support.sandbox import until
from support.sharing import CONTEXT, entry, hook, notes, other_project, remember, texts
from support.store import sql

RULE = "Always store amounts as integer cents."


@pytest.fixture
def chat(project):
    return ClaudeChat(project, [{"user": RULE, "assistant": "I will use cents."}])


@pytest.fixture
def tidy(acm, standin, chat):
    """tidy(COMMAND, ...) has a worker run acm's commands.

    It gives the job and the object that each command printed.
    """

    def tidy(*commands, bare=False):
        codex = standin(
            "codex",
            *(runs_acm(acm, *command, bare=bare) for command in commands),
            do.say("Tidied."),
        )
        (job,) = tidy_with_codex(acm)["jobs"]
        assert job["state"] == "done"
        printed = (ran["output"].splitlines() for ran in codex.runs[-1].ran)
        return job, [
            json.loads(next(line for line in lines if line[0] == "{")) for lines in printed
        ]

    return tidy


def tidy_with_codex(acm):
    return acm.json("tidy", "--with", "codex", "--seconds", "50")


def waiting(acm):
    return acm.json("review").get("proposals", [])


# By rules


def test_exact_duplicates_are_merged_and_nothing_is_erased(acm):
    short = acm.json("note", "Use tabs", "--harness", "codex")["id"]
    long = remember(acm, "Use tabs", "--harness", "claude")
    remember(acm, "Use tabs in Makefiles")
    elsewhere = other_project(acm)
    remember(elsewhere, "Use tabs")
    assert acm.json("tidy")["merged"] == [{"id": short, "into": long}]
    assert (texts(acm), texts(elsewhere)) == (["Use tabs", "Use tabs in Makefiles"], ["Use tabs"])
    assert acm.json("read", short)["replaced_by"] == long
    assert "merged" not in acm.json("tidy")


def test_a_merge_keeps_the_users_pin_over_an_agents(acm, state):
    keeper = remember(acm, "Use tabs")
    acm("mark", remember(acm, "Use  tabs"), "pinned")
    acm("mark", remember(acm, "Use   tabs"), "pinned", "--harness", "claude")
    acm("tidy")
    assert sql(state, f"SELECT pinned_by FROM notes WHERE id = '{keeper}'") == [("cli",)]


def test_a_merge_keeps_the_persons_note_over_an_agents_that_repeats_their_words(acm, state):
    remember(acm, "Use tabs", "--harness", "claude")
    sql(state, "UPDATE notes SET from_user = 1")
    own = remember(acm, "Use tabs")
    acm("tidy")
    assert list(notes(acm)) == [own]


def test_a_merge_keeps_the_shared_note_over_a_private_twin(acm, state):
    acm("share")
    remember(acm, "Use tabs", "--scope", "private")
    shared = remember(acm, "Use tabs")
    acm("tidy")
    assert list(notes(acm)) == list(notes(acm.using(env={"ACM_HOME": state / "fresh"}))) == [shared]


@pytest.mark.parametrize(
    "flags", [("--tier", "short"), ("--tier", "long"), ("--tier", "long", "--scope", "private")]
)
def test_our_note_is_not_merged_into_one_that_a_branch_switch_can_take_away(acm, project, flags):
    file = write(project / CONTEXT, entry("Use tabs"))
    acm("note", "Use tabs", *flags)
    acm("tidy")
    file.unlink()
    assert texts(acm) == ["Use tabs"]


def test_stale_and_contradictory_notes_are_only_reported(acm, project, standin, chat):
    codex = standin("codex")
    stale = remember(acm, "README.md has the title")
    pair = {remember(acm, f"The staging database listens on port {port}") for port in (5432, 6543)}
    write(project / "README.md", "# Tour\n")
    report = acm.json("tidy")
    assert report["stale"] == [
        {"id": stale, "files": ["README.md"], "text": "README.md has the title"}
    ]
    assert [{one["id"], one["other"]} for one in report["check"]] == [pair]
    assert all(key in acm("tidy") for key in (stale, *pair))
    assert (set(notes(acm)), codex.runs) == ({stale, *pair}, [])


def test_only_old_files_of_ended_jobs_are_cleared(acm, standin, state):
    gate, boss = Gate(), Boss(acm)
    codex = standin("codex", do.say("Done.")).then(gate.step, when="Wait")
    old, recent, running = boss.run("codex"), boss.run("codex"), boss.start("codex", "Wait")
    codex.started(3)
    for job in (old, running):
        for path in (state / "jobs").glob(f"{job['id']}*"):
            os.utime(path, (time.time() - 90 * 86400,) * 2)
    assert acm.json("tidy")["cleared_files"] > 0
    assert {path.name.partition(".")[0] for path in (state / "jobs").iterdir()} == {
        recent["id"],
        running["id"],
    }
    assert acm.json("read", old["id"])["text"] == "Done."


# With an agent


def test_the_worker_is_read_only_and_is_given_the_chats_and_stale_notes(
    acm, project, standin, chat
):
    chat.add([{"user": "Deploy with ghp_" + "a1B2" * 9}])
    ClaudeChat(other_project(acm).cwd, [{"user": "About another project"}])
    stale = remember(acm, "README.md has the title")
    write(project / "README.md", "# Tour\n")
    codex = standin("codex")
    tidy_with_codex(acm)
    run = codex.started()
    assert "read-only" in " ".join(run.argv)
    assert [
        part for part in (f"{chat.id}#1", RULE, f"Stale note {stale}") if part not in run.stdin
    ] == []
    assert [part for part in ("a1B2", "About another project") if part in run.stdin] == []


def test_a_distilled_note_is_long_and_cites_its_message(acm, tidy, chat):
    job, (added,) = tidy(("note", "Amounts are integer cents", "--sources", f"{chat.id}#1"))
    chat.path.unlink()
    note = acm.json("read", added["id"])
    assert (note["by"], note["tier"]) == ("codex", "long")
    assert note["sources"] == [{"id": f"{chat.id}#1", "role": "user", "text": RULE}]
    assert job["notes"] == acm.json("read", job["id"])["notes"] == [added["id"]]
    assert [entry["id"] for entry in acm.json("log")["entries"]] == [job["id"]]


def test_a_pass_says_so_if_it_has_made_nothing(tidy, chat):
    job, _ = tidy()
    assert job["flags"] == ["It saved no note, and proposed no change."]
    chat.add([{"user": "Use tabs."}])
    job, _ = tidy(("note", RULE, "--sources", f"{chat.id}#1"))
    assert "flags" not in job


def test_a_citation_that_does_not_exist_is_refused(acm, tidy, chat):
    foreign = ClaudeChat(other_project(acm).cwd, [{"user": "About another project"}])
    sources = [
        f"{chat.id}#99",
        f"{chat.id}#0",
        f"{chat.id}#1-99",
        chat.id,
        "no-such-chat#1",
        f"{foreign.id}#1",
    ]
    commands = [("note", "Made up", "--sources", f"{chat.id}#1", source) for source in sources]
    _, results = tidy(*commands, ("note", "Made up"))
    assert ["error" in result for result in results] == [True] * 7
    assert texts(acm) == []


def test_a_chat_is_distilled_once_and_then_only_what_is_new(acm, standin, chat):
    codex = standin("codex", do.transcript(), do.say("Tidied."))
    tidy_with_codex(acm)
    assert "jobs" not in tidy_with_codex(acm)
    chat.add([{"user": "Never deploy on Fridays."}])
    tidy_with_codex(acm)
    _, second = codex.runs
    assert f"{chat.id}#3 (user):\n    Never deploy on Fridays." in second.stdin
    assert RULE not in second.stdin


def test_a_failed_pass_leaves_its_chats_to_be_distilled(acm, standin, chat):
    codex = standin("codex", do.exit(3)).then(do.say("Tidied."))
    assert tidy_with_codex(acm)["jobs"][0]["state"] == "failed"
    tidy_with_codex(acm)
    assert RULE in codex.started(2).stdin


def test_many_long_chats_are_all_distilled_in_the_end(acm, project, standin):
    for number in range(12):
        ClaudeChat(
            project, [{"user": f"Rule {number}: keep it.", "assistant": "Very well. " * 3000}]
        )
    codex = standin("codex")
    until(lambda: "jobs" not in tidy_with_codex(acm), 90)
    briefs = "".join(run.stdin for run in codex.runs)
    assert [briefs.count(f"Rule {number}: keep it.") for number in range(12)] == [1] * 12


def test_one_pass_runs_at_a_time(acm, standin, chat):
    codex = standin("codex", Gate().step)
    racing = [acm.start("tidy", "--with", "codex", "--seconds", "0") for _ in range(4)]
    assert sorted(process.wait() for process in racing) == [0, 1, 1, 1]
    codex.started()
    assert "already" in acm.run("tidy", "--with", "codex", code=1).stderr


def test_an_agent_that_may_not_see_the_chats_does_not_tidy(acm, standin, chat):
    codex = standin("codex")
    acm("config", "agents", "claude")
    acm.run("tidy", "--with", "codex", code=1)
    assert codex.runs == []


def test_the_worker_may_confirm_a_stale_note(acm, project, tidy):
    note = remember(acm, "README.md has the title")
    write(project / "README.md", "# Tour\n")
    tidy(("mark", note, "confirmed"))
    assert (list(notes(acm)), notes(acm, "--stale"), waiting(acm)) == ([note], {}, [])


# Proposals


@pytest.fixture
def proposed(acm, tidy, chat):
    """Four shared notes, and proposals to retract the first, replace the second, merge the rest."""

    def proposed(bare=False):
        acm("share")
        ids = [
            remember(acm, text, "--section", "Facts")
            for text in ("Fridays", "Floats", "Tabs", "Width 4")
        ]
        job, _ = tidy(
            ("mark", ids[0], "retracted", "--reason", "It broke the weekend"),
            ("note", "Cents", "--supersedes", ids[1], "--sources", f"{chat.id}#1"),
            ("note", "Tabs of width 4", "--supersedes", ",".join(ids[2:])),
            bare=bare,
        )
        return ids, job

    return proposed


@pytest.mark.parametrize("bare", [False, True], ids=["inherited", "bare"])
def test_ending_a_note_is_only_a_proposal(acm, project, proposed, bare):
    ids, job = proposed(bare)
    assert list(notes(acm)) == ids
    assert (project / CONTEXT).read_text().count("<!-- ctx:") == 4
    proposals = waiting(acm)
    assert [
        (one["by"], one["action"], one.get("text"), [n["id"] for n in one["notes"]])
        for one in proposals
    ] == [
        ("codex", "retract", None, ids[:1]),
        ("codex", "replace", "Cents", ids[1:2]),
        ("codex", "replace", "Tabs of width 4", ids[2:]),
    ]
    assert sorted(job["proposals"]) == sorted(one["id"] for one in proposals)
    assert all(
        words in acm("review") for words in ("Fridays", "It broke the weekend", "Floats", "Cents")
    )
    assert waiting(other_project(acm)) == []


def test_accepted_proposals_take_effect_in_the_workers_name_and_are_shared(acm, state, proposed):
    ids, _ = proposed()
    _, replaced, _ = (acm.json("review", one["id"], "accept") for one in waiting(acm))
    assert (
        texts(acm)
        == texts(acm.using(env={"ACM_HOME": state / "fresh"}))
        == ["Cents", "Tabs of width 4"]
    )
    note = acm.json("read", replaced["note"])
    assert (note["by"], note["tier"], note["section"], note["sources"][0]["text"]) == (
        "codex",
        "long",
        "Facts",
        RULE,
    )
    assert acm.json("read", ids[0])["reason"] == "It broke the weekend"
    assert waiting(acm) == []


def test_a_rejected_or_outdated_proposal_changes_nothing(acm, proposed):
    ids, _ = proposed()
    retraction, replacement, merger = (one["id"] for one in waiting(acm))
    acm("review", retraction, "reject")
    acm.run("review", retraction, "accept", code=1)
    acm("review", replacement)
    newer = remember(acm, "Width 8", "--supersedes", ids[3])
    assert newer in acm.run("review", merger, "accept", code=1).stderr
    assert texts(acm) == ["Floats", "Fridays", "Tabs", "Width 8"]
    assert [one["id"] for one in waiting(acm)] == [replacement, merger]


def test_the_worker_has_no_other_way_to_end_a_note(acm, project, tidy, tmp_path):
    backup = acm.json("backup")["path"]
    note, preference = remember(acm, "Use tabs"), remember(acm, "I like tea", "--scope", "global")
    ending = write(
        tmp_path / "CONTEXT.md", entry("Use tabs", id=note) + entry("Gone", retracts=note)
    )
    before = snapshot(project)
    _, (first, again, *refused) = tidy(
        *[("mark", note, "retracted")] * 2,
        *[
            ("review",),
            ("tidy",),
            ("forget", note, "--yes"),
            ("restore", backup),
            ("import", ending),
            ("share",),
        ],
        *[
            ("mark", preference, "retracted"),
            ("delegate", "codex", "Retract it"),
            ("config", "max_depth", "2"),
        ],
    )
    assert [result["error"] for result in refused] == ["not_allowed"] * 9
    assert [one["id"] for one in waiting(acm)] == [first["proposal"]] == [again["proposal"]]
    assert (texts(acm), snapshot(project).keys()) == (["I like tea", "Use tabs"], before.keys())


def test_the_workers_mcp_server_only_proposes_too(acm, connect, standin, chat):
    note, codex = remember(acm, "Use tabs"), standin("codex", Gate().step)
    acm("tidy", "--with", "codex", "--seconds", "0")
    server = connect("codex", codex.started().chat, env=codex.started().env)
    server.call("note_mark", id=note, as_="retracted")
    server.call("note_add", text="Use spaces", supersedes=note)
    assert (texts(acm), len(waiting(acm))) == (["Use tabs"], 2)


# When a chat ends


def test_distilling_is_off_until_it_is_configured_and_then_hourly(
    acm, sandbox, standin, state, chat
):
    codex = standin("codex")

    def runs_after_an_end():
        chat.add([{"user": "And one more rule."}])
        hook(acm, "end", chat.id)
        nothing_left(sandbox)
        return len(codex.runs)

    assert runs_after_an_end() == 0
    acm("config", "distil", "codex")
    assert [runs_after_an_end(), runs_after_an_end()] == [1, 1]
    assert RULE in codex.started().stdin
    sql(state, "UPDATE settings SET value = value - 3601 WHERE key = 'distilled_at'")
    assert runs_after_an_end() == 2
    sql(state, "UPDATE settings SET value = value - 3601 WHERE key = 'distilled_at'")
    acm("config", "distil", "off")
    assert runs_after_an_end() == 2


def test_the_end_of_a_jobs_chat_distils_nothing(acm, sandbox, standin, chat):
    standin("claude", do.transcript(), do.say("Done."))
    codex, job = standin("codex"), Boss(acm, "codex").run("claude")
    acm("config", "distil", "codex")
    hook(acm, "end", job["chat"])
    nothing_left(sandbox)
    assert codex.runs == []
    hook(acm, "end", chat.id)
    assert job["chat"] not in codex.started().stdin


@pytest.mark.parametrize("agent", ["nobody", "vscode"])
def test_only_an_agent_that_runs_jobs_can_distil(acm, chat, agent):
    for command in (("config", "distil", agent), ("tidy", "--with", agent)):
        done = acm.run(*command, code=None)
        assert done.returncode
        assert "codex" in done.stderr


def test_cursor_is_refused_as_the_distiller(acm, standin):
    standin("cursor")
    acm("config", "distil", "codex")
    assert "cursor" in acm.run("config", "distil", "cursor", code=2).stderr.lower()
    assert acm.json("config", "distil")["settings"][0]["value"] == "codex"


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_merged_twin_keeps_the_pin_and_the_users_rank(acm, connect, is_shared):
    if is_shared:
        acm("share")
    codex = connect("codex")
    codex.call("note_add", text="Use tabs", tier="long")
    own = remember(acm, "Use tabs")
    codex.call("note_add", text="Pack light", tier="long")
    acm("mark", remember(acm, "Pack light", "--harness", "claude"), "pinned")
    codex.call("note_add", text="A later finding", tier="long")
    assert len(acm.json("tidy")["merged"]) == 2
    told = hook(acm, "start")
    assert told.index("Pack light") < told.index("Use tabs") < told.index("A later finding")
    assert is_shared or own in notes(acm)
