"""Finding the chat to continue.

What `chats` and `choose` show, in what order, and when nobody is asked.
"""

import time

import pytest

from support.chats import ClaudeChat, CodexChat, HeadlessClaudeChat
from support.reading import listing, simple_chat
from support.repos import git, write
from support.samples import EVERY
from support.scenes import scene

HOUR = 3600


def chat_in(folder, hours_ago, ending="done", form=ClaudeChat, **options):
    return form(
        folder, [{"user": "Plan the trip"}], ending, at=time.time() - hours_ago * HOUR, **options
    )


def ids(entries):
    return [entry["chat"] for entry in entries]


@pytest.fixture(params=["chats", "choose"])
def way(request):
    return request.param


@pytest.fixture
def listed(connect, way):
    """Gives the entries of one of the two lists, and how many it says that it leaves out."""
    client = connect("copilot")

    def listed():
        result = client.call("chats" if way == "chats" else "resume")
        return result[way], result.get("more", 0)

    return listed


@pytest.fixture
def side(project, tmp_path):
    """A second worktree, on the branch trains."""
    git(project, "worktree", "add", "--quiet", "-b", "trains", tmp_path / "side")
    return tmp_path / "side"


# What an entry shows


def test_an_entry_shows_the_last_request(project, listed):
    chat_in(project, 2)
    ClaudeChat(
        project, [{"user": "Plan the trip"}, {"user": "Pack"}, {"user": "Book\nthe hotel"}], "limit"
    )
    entries, _ = listed()
    assert (entries[0]["first"], entries[0]["last"]) == ("Plan the trip", "Book the hotel")


@pytest.mark.parametrize("agent", EVERY)
def test_every_agents_entry_has_a_last_request(acm, project, agent):
    chat = simple_chat(agent, project, "Book the hotel")
    assert listing(acm)[chat]["last"] == "Book the hotel"
    acm("index")
    assert listing(acm)[chat]["last"] == "Book the hotel"


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
def test_the_last_request_is_not_that_of_a_copy_which_the_chat_has_outgrown(acm, project, form):
    chat = form(project, [{"user": "Plan the trip"}, {"user": "Pack"}])
    acm("index")
    chat.add([{"user": "Book the hotel"}], "done")
    assert listing(acm)[chat.id]["last"] == "Book the hotel"


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
def test_the_last_request_is_found_behind_a_long_turn(acm, project, form):
    actions = ({"run": f"make part{number}", "output": "built\n" * 1000} for number in range(150))
    chat = form(
        project,
        [{"user": "Plan the trip"}, {"user": "Book the hotel", "actions": actions}],
        "limit",
    )
    assert listing(acm)[chat.id]["last"] == "Book the hotel"


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
@pytest.mark.parametrize("words", ["assistant", '{"role":"assistant","type":"response_item"}'])
def test_a_request_that_looks_like_the_models_work_is_not_passed_over(acm, project, form, words):
    chat = form(project, [{"user": "Plan the trip"}, {"user": words}])
    assert listing(acm)[chat.id]["last"] == words


def test_words_typed_while_allowing_a_tool_are_the_last_request(acm, project):
    claude = scene("claude", project)
    call, result = claude.chat.run({"run": "./book ferry"})
    result["message"]["content"].append({"type": "text", "text": "Only one way"})
    claude.add(call, result)
    assert listing(acm)[claude.id]["last"] == "Only one way"


def test_a_slash_command_that_was_answered_stays_the_last_request(acm, project):
    claude = scene("claude", project)
    claude.inject("<command-name>/pack</command-name><command-message>pack</command-message>")
    claude.say("Packed.")
    claude.inject("<command-name>/model</command-name><command-message>model</command-message>")
    claude.inject("<local-command-stdout>Set model</local-command-stdout>")
    assert listing(acm)[claude.id]["last"] == "/pack"


def test_a_first_prompt_that_was_typed_again_is_listed_as_it_then_was(acm, project):
    chat = ClaudeChat(project, [])
    hook = {"type": "hook_progress", "hookEvent": "SessionStart"}
    chat.append([chat.record({"type": "progress", "data": hook})])
    start = chat.leaf
    chat.add([{"user": "Plan the trap"}])
    chat.leaf = start
    long_answer = "Planned. " * 5000  # so that only the chat's ends are read
    chat.add([{"user": "Plan the trip", "assistant": long_answer}])
    assert listing(acm)[chat.id]["first"] == "Plan the trip"


def test_the_last_request_outlives_the_transcript_and_holds_no_secret(acm, project):
    chat = ClaudeChat(
        project, [{"user": "Plan the trip"}, {"user": "Log in with ghp_" + "Ab1" * 12}]
    )
    assert listing(acm)[chat.id]["last"] == "Log in with [redacted]"
    acm("index")
    chat.path.unlink()
    assert listing(acm)[chat.id]["last"] == "Log in with [redacted]"


def test_an_entry_shows_the_branch_and_worktree_that_the_chat_has_moved_to(project, side, listed):
    stayed = [chat_in(project, 3), chat_in(project, 4)]
    moved = chat_in(project, 2)
    moved.folder, moved.branch = side, "trains"
    moved.add([{"user": "Go on in the other worktree"}])
    entries, _ = listed()
    assert {entry["chat"]: (entry["branch"], entry.get("worktree")) for entry in entries} == {
        stayed[0].id: ("main", None),
        stayed[1].id: ("main", None),
        moved.id: ("trains", str(side)),
    }


def test_a_chat_that_records_only_its_first_branch_shows_the_one_it_switched_to(acm, project):
    before = chat_in(project, 2, form=CodexChat)
    during = chat_in(project, 1, form=CodexChat)
    git(project, "switch", "--quiet", "--create", "trains")
    during.add([{"user": "Go on", "at": time.time() + 1}])
    assert {id: entry["branch"] for id, entry in listing(acm).items()} == {
        during.id: "trains",
        before.id: "main",
    }


@pytest.mark.parametrize("command", ["chats", "resume"])
def test_people_are_shown_the_last_request_the_branch_and_the_worktree(acm, project, side, command):
    chat_in(project, 2)
    chat_in(project, 3)
    ClaudeChat(side, [{"user": "Plan the trip"}, {"user": "Book the hotel"}], branch="trains")
    shown = acm(command)
    assert "last: Book the hotel" in shown
    assert f"trains in {side}" in shown


# The order, and what is left out


def test_chats_that_hit_a_limit_come_first(project, listed):
    newest, older = chat_in(project, 1), chat_in(project, 3)
    stopped, stopped_earlier = chat_in(project, 2, "limit"), chat_in(project, 30, "limit")
    entries, _ = listed()
    assert ids(entries) == [stopped.id, stopped_earlier.id, newest.id, older.id]


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
def test_no_number_of_newer_chats_hides_one_that_hit_a_limit(project, listed, form):
    stopped = chat_in(project, 48, "limit", form)
    for hours in range(1, 31):
        chat_in(project, hours)
    entries, _ = listed()
    assert ids(entries)[0] == stopped.id


def test_a_chat_that_was_continued_no_longer_comes_first(project, connect, listed):
    stopped, newer = chat_in(project, 2, "limit"), chat_in(project, 1)
    connect("codex").call("resume", chat=stopped.id)
    entries, _ = listed()
    assert ids(entries) == [newer.id, stopped.id]


def test_a_limit_from_months_ago_does_not_come_first(project, listed):
    stopped, newer = chat_in(project, 24 * 90, "limit"), chat_in(project, 1)
    entries, _ = listed()
    assert ids(entries) == [newer.id, stopped.id]


def test_empty_chats_are_neither_listed_nor_counted(project, listed):
    real = [chat_in(project, 5).id, chat_in(project, 6).id]
    for form in [ClaudeChat, CodexChat] * 15:
        form(project, [])
    entries, more = listed()
    assert (ids(entries), more) == (real, 0)


@pytest.mark.parametrize("form", [HeadlessClaudeChat, CodexChat])
@pytest.mark.parametrize("ending", ["done", "limit"])
def test_chats_that_programs_made_do_not_crowd_out_peoples(project, listed, form, ending):
    stopped, finished = chat_in(project, 40, "limit"), chat_in(project, 50)
    for hours in range(1, 31):
        chat_in(project, hours, ending, form)
    entries, _ = listed()
    assert {stopped.id, finished.id} <= set(ids(entries))


def test_a_programs_old_chat_is_listed_if_there_is_room_and_else_counted(acm, project):
    programs = chat_in(project, 24 * 30, form=HeadlessClaudeChat)
    peoples = [chat_in(project, 1).id, chat_in(project, 24 * 60).id]
    assert ids(acm.json("chats")["chats"]) == [peoples[0], programs.id, peoples[1]]
    short = acm.json("chats", "--limit", 2)
    assert (ids(short["chats"]), short["more"]) == (peoples, 1)


def test_jobs_chats_come_after_peoples_also_after_those_of_another_worktree(acm, project, side):
    theirs = CodexChat(side, [{"user": "Plan the trip"}], at=time.time() - 600)
    workers = CodexChat(project, [{"user": "[acm job j_0123] Pack"}], at=time.time() - 60)
    assert [chat["chat"] for chat in acm.json("chats")["chats"]] == [theirs.id, workers.id]


def test_a_jobs_chat_takes_no_other_chats_place(acm, project):
    scripted = ClaudeChat(project, [{"user": "Plan the trip"}], at=time.time() - 600)
    write(scripted.path, scripted.path.read_text().replace('"cli"', '"sdk-cli"'))
    CodexChat(project, [{"user": "[acm job j_0123] Pack"}], at=time.time() - 60)
    assert [chat["chat"] for chat in acm.json("chats", "--limit", 1)["chats"]] == [scripted.id]


def test_a_list_that_is_cut_says_by_how_many(project, listed):
    for hours in range(1, 31):
        chat_in(project, hours)
    entries, more = listed()
    assert more > 0
    assert len(entries) + more == 30


@pytest.mark.parametrize(("command", "remedy"), [("chats", "--limit"), ("resume", "--about")])
def test_people_are_told_that_a_list_is_cut_and_how_to_see_the_rest(acm, project, command, remedy):
    chats = [chat_in(project, hours) for hours in range(1, 31)]
    shown = acm(command)
    left_out = sum(chat.id not in shown for chat in chats)
    assert f"{left_out} more chats" in shown
    assert remedy in shown


# When nobody need be asked


def test_the_only_chat_in_this_worktree_is_taken_without_a_question(acm, project, side):
    here, there = chat_in(project, 2), chat_in(side, 1)
    assert acm.json("resume")["chat"] == here.id
    assert acm.using(cwd=side).json("resume")["chat"] == there.id


def test_the_only_chat_in_this_worktree_is_taken_however_busy_the_others_are(acm, project, side):
    here = chat_in(project, 2)
    for _ in range(30):
        chat_in(side, 1)
    assert acm.json("resume")["chat"] == here.id


def test_a_limit_in_another_worktree_is_mentioned_when_it_is_passed_over(acm, project, side):
    here, stopped = chat_in(project, 2), chat_in(side, 1, "limit")
    handoff = acm.json("resume")
    assert handoff["chat"] == here.id
    assert stopped.id in handoff["warning"]
    assert str(side) in handoff["warning"]


def test_an_empty_chat_is_no_reason_to_ask(acm, project):
    chat = chat_in(project, 2)
    ClaudeChat(project, [])
    assert acm.json("resume")["chat"] == chat.id


def test_with_two_chats_here_the_user_is_asked_and_this_worktrees_come_first(acm, project, side):
    chats = [chat_in(project, 2), chat_in(project, 3), chat_in(side, 1)]
    assert ids(acm.json("resume")["choose"]) == [chat.id for chat in chats]


def test_with_no_chat_here_another_worktrees_only_one_is_taken(acm, side):
    chat = chat_in(side, 1)
    assert acm.json("resume")["chat"] == chat.id
