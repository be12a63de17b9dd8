"""What a handoff's file brings to another machine, and what it says was left behind."""

import json
import time

import pytest

from support.chats import ClaudeChat, CodexChat
from support.handoffs import GOAL, LAST, all_said, done, prose, reported_chores, said
from support.repos import commit, git, make_repo, write

FAILING = {"run": "make test", "output": "1 failed: test_refund", "exit": 2}
# As `resume --out` wrote it before handoffs had actions.
EARLIER_FORMAT = {
    "from": "codex",
    "chat": "0b5e7c1a-52d4-4c0e-9a37-6f1d2e8b4a90",
    "ended": "limit",
    "thread": {"id": "t_4kq2", "name": GOAL},
    "messages": [
        {"n": 1, "role": "user", "text": GOAL},
        {"n": 2, "role": "assistant", "text": "Started."},
        {"n": 3, "role": "user", "text": LAST},
    ],
    "files": ["src/refund.py"],
    "plan": [{"text": "Write it", "done": True}, {"text": "Test it", "done": False}],
    "failed": {"command": "make test", "exit": 2, "output": "1 failed: test_refund"},
    "git": {"branch": "refunds", "uncommitted": ["src/refund.py"]},
    "next": "Carry on from here; the user's words still apply.",
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "handoff.json"


@pytest.fixture
def elsewhere(acm, tmp_path):
    """The command line of another machine, in its own clone, on main."""
    (tmp_path / "home").mkdir()
    return acm.using(cwd=make_repo(tmp_path / "clone"), env={"HOME": tmp_path / "home"})


@pytest.fixture
def carry(acm, elsewhere, file):
    """Gives a chat's handoff as it is on the other machine."""

    def carry(chat):
        acm("resume", chat.id, "--out", file)
        return elsewhere.json("resume", "--from", file)

    return carry


@pytest.mark.parametrize("checked_out", ["refunds", "other"])
def test_the_chat_keeps_its_branch(project, elsewhere, carry, checked_out):
    git(project, "switch", "--quiet", "--create", checked_out)
    handoff = carry(ClaudeChat(project, [{"user": LAST}], branch="refunds"))
    assert handoff["branch"] == "refunds"
    assert handoff["git"] == {"branch": "main"}
    assert elsewhere.json("chats")["chats"][0]["branch"] == "refunds"


def test_both_machines_are_told_which_uncommitted_files_did_not_travel(
    acm, project, elsewhere, file
):
    write(project / "src/refund.py", "")
    ClaudeChat(project, [{"user": LAST}])
    told = "Uncommitted files do not travel with a handoff: src/refund.py."
    assert told in acm("resume", "--out", file)
    assert told in elsewhere("resume", "--from", file)
    assert told in elsewhere.json("resume")["warning"]


def test_the_command_for_the_other_machine_has_the_files_place_in_the_home(acm, project, home):
    ClaudeChat(project, [{"user": LAST}])
    told = acm("resume", "--out", home / "refunds.json")
    assert "`acm resume --from ~/refunds.json`" in told


def test_unpushed_commits_are_named_too(project, carry, tmp_path):
    git(tmp_path, "clone", "--quiet", "--bare", project, "remote.git")
    git(project, "remote", "add", "origin", tmp_path / "remote.git")
    git(project, "fetch", "--quiet")
    commit(project, {"fares.py": ""}, "Add the fares")
    assert "Add the fares" in carry(ClaudeChat(project, [{"user": LAST}]))["warning"]


def test_the_files_left_behind_are_those_of_the_chats_own_worktree(project, carry, tmp_path):
    git(project, "worktree", "add", "--quiet", "-b", "refunds", tmp_path / "side")
    write(tmp_path / "side/refund.py", "")
    write(project / "unrelated.py", "")
    handoff = carry(
        ClaudeChat(
            tmp_path / "side",
            [{"user": LAST, "actions": [{"edit": "refund.py"}]}],
            branch="refunds",
        )
    )
    assert "refund.py" in handoff["warning"]
    assert "unrelated.py" not in handoff["warning"]
    assert handoff["branch"] == "refunds"


def test_there_is_no_warning_when_nothing_was_left_behind(project, carry):
    assert "warning" not in carry(ClaudeChat(project, [{"user": LAST}]))


def test_the_plan_the_actions_and_the_commands_travel(acm, project, carry):
    actions = [
        {"propose": "Refund by voucher."},
        {"run": "make lint"},
        {"edit": "a.py"},
        {"edit": "b.py", "failed": True},
    ]
    chat = ClaudeChat(
        project,
        [{"user": LAST, "actions": [*actions, {"say": "Now the tests."}, FAILING]}],
        "limit",
    )
    here = acm.json("resume", chat.id)
    there = carry(chat)
    assert len(done(there)) == 4
    assert done(there) == done(here)
    assert all_said(there) == all_said(here)
    assert there["messages"][1]["proposal"] == "approved"
    assert there["messages"][-1]["n"] < there["actions"][-1]["n"]
    assert (there["commands"], there["failed"]) == (here["commands"], here["failed"])


@pytest.mark.parametrize("turns_since", [2, 60])
def test_a_failure_from_an_earlier_turn_travels(acm, project, carry, turns_since):
    pushed = {"user": GOAL, "actions": [{"run": "git push"}, FAILING]}
    chat = ClaudeChat(project, [pushed, *reported_chores(turns_since)])
    assert carry(chat)["failed"] == acm.json("resume", chat.id)["failed"]


def test_a_full_handoff_keeps_its_goal_last_request_and_last_answer(project, carry):
    write(project / "src/refund.py", "")
    answer = prose(5000)
    handoff = carry(
        ClaudeChat(
            project, [{"user": GOAL}, *reported_chores(60), {"user": LAST, "assistant": answer}]
        )
    )
    assert (said(handoff)[0], said(handoff)[-1]) == (GOAL, LAST)
    assert handoff["messages"][-1]["text"] == answer


def test_a_file_in_the_earlier_format_is_still_taken_in(elsewhere, file):
    write(file, json.dumps(EARLIER_FORMAT))
    handoff = elsewhere.json("resume", "--from", file)
    assert all_said(handoff) == all_said(EARLIER_FORMAT)
    for key in ("from", "chat", "ended", "files", "plan", "failed"):
        assert handoff[key] == EARLIER_FORMAT[key]
    assert handoff["branch"] == "refunds"
    assert "src/refund.py" in handoff["warning"]


def test_import_points_a_handoff_or_a_transcript_elsewhere(acm, project, file):
    chat = ClaudeChat(project, [{"user": GOAL}])
    acm("resume", chat.id, "--out", file)
    for path in (file, chat.path):
        assert "`acm resume --from FILE`" in acm.run("import", path, code=1).stderr
    assert "notes" not in acm.json("notes")


def test_a_chat_that_this_machine_has_in_another_project_is_pointed_to(
    acm, project, file, tmp_path
):
    chat = ClaudeChat(project, [{"user": GOAL}])
    acm("resume", chat.id, "--out", file)
    other = acm.using(cwd=make_repo(tmp_path / "other"))
    refusal = other.run("resume", "--from", file, code=1).stderr
    assert f"`acm resume {chat.id} --repo {project}`" in refusal
    assert GOAL in other("resume", chat.id, "--repo", project)


def test_both_machines_are_told_that_the_work_went_on_in_a_later_chat(
    acm, connect, project, elsewhere, file
):
    first = CodexChat(project, [{"user": GOAL}], "limit", at=time.time() - 86400)
    later = ClaudeChat(project, [{"user": "Go on, with bankers' rounding", "assistant": "Done."}])
    connect("claude", later.id).call("resume", chat=first.id)
    notice = f"The work went on in the claude chat {later.id}."
    assert notice in acm("resume", first.id, "--out", file)
    assert notice in elsewhere("resume", "--from", file)
    assert "the other machine, to codex" in elsewhere("search", "another machine")


def test_a_chat_that_went_on_there_is_not_offered_here_nor_its_sequel_sent_for(
    acm, connect, project, elsewhere, carry
):
    first = CodexChat(project, [{"user": GOAL}], "limit", at=time.time() - 86400)
    later = ClaudeChat(project, [{"user": "Go on, with bankers' rounding", "assistant": "Done."}])
    connect("claude", later.id).call("resume", chat=first.id)
    carry(first)
    handoff = carry(later)
    assert "warning" not in handoff
    assert all_said(handoff).count(GOAL) == 1
    assert "continued in claude" in elsewhere("chats")
    assert "stopped" not in elsewhere.json("context")


def import_backup(acm, elsewhere):
    for clone in (acm.cwd, elsewhere.cwd):
        git(clone, "remote", "add", "origin", "https://example.invalid/team/trip")
    acm("index")
    assert elsewhere.json("import", acm.json("backup")["path"])["chats"]


@pytest.mark.parametrize("has_later_chat", [True, False])
def test_beside_a_backups_copy_the_file_still_tells_what_came_later_and_what_was_left(
    acm, connect, project, elsewhere, file, has_later_chat
):
    first = CodexChat(project, [{"user": GOAL}], "limit", at=time.time() - 86400)
    later = ClaudeChat(project, [{"user": "Go on, with bankers' rounding", "assistant": "Done."}])
    connect("claude", later.id).call("resume", chat=first.id)
    write(project / "refund.py", "")
    acm("resume", first.id, "--out", file)
    if not has_later_chat:
        acm("forget", later.id, "--yes")
    import_backup(acm, elsewhere)
    elsewhere("resume", "--from", file)
    again = elsewhere("resume", "--from", file)
    assert "do not travel with a handoff: refund.py" in again
    assert again.count("bankers' rounding") == 1
    assert ("--out FILE` on that machine" in again) != has_later_chat
    copy = elsewhere("read", first.id)
    assert copy.count("came from another machine") == 1
    assert ("bankers' rounding" in copy) != has_later_chat


@pytest.mark.parametrize("is_copy_older", [True, False])
def test_a_backups_copy_is_used_unless_the_file_is_newer(
    acm, project, elsewhere, carry, is_copy_older
):
    steps = [{"run": f"step {number}", "output": "fine"} for number in range(300)]
    chat = CodexChat(project, [{"user": GOAL, "actions": steps}, {"user": "Then test."}])
    import_backup(acm, elsewhere)
    if is_copy_older:
        chat.add([{"user": LAST}])
    assert (LAST in all_said(carry(chat))) == is_copy_older
    is_whole = elsewhere("read", chat.id).count("$ step") == len(steps)
    assert is_whole != is_copy_older


def test_a_short_chat_keeps_its_positions_and_has_nothing_twice(acm, project, elsewhere, carry):
    actions = [{"edit": "ledger.py"}, {"run": "make test", "output": "3 passed"}]
    chat = ClaudeChat(project, [{"user": GOAL, "actions": actions}], "limit")
    carried = carry(chat)
    assert [(message["n"], message["text"]) for message in carried["messages"]] == [(1, GOAL)]
    assert [action["n"] for action in carried["actions"]] == [2, 3]
    assert (carried["files"], carried["commands"]) == (["ledger.py"], ["make test"])
