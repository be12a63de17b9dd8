"""What was done when: chats in `acm log`, `acm chats --all --since`, and `acm read CHAT`."""

import re
import time
from datetime import datetime, timedelta

import pytest

from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.repos import git, make_repo
from support.sharing import remember, texts

TOKEN = "ghp_" + "a1B2" * 9


def noon(days_ago):
    """Return noon of an earlier day. The sandbox's clock is UTC."""
    midnight = time.time() // 86400 * 86400
    return midnight + 43200 - days_ago * 86400


def turn(user, at, *files, assistant="Done."):
    actions = [{"edit": name} for name in files]
    return {"user": user, "assistant": assistant, "at": at, "actions": actions}


def days(acm, *flags):
    return acm.json("log", *flags).get("chats", [])


# acm log


def test_the_log_has_what_a_chat_asked_edited_and_how_it_ended(acm, project):
    turns = [
        turn(f"Add refunds with {TOKEN}", noon(1), "src/pay.py"),
        turn("Test it", noon(1) + 60),
    ]
    chat = ClaudeChat(project, turns)
    assert acm("log", "yesterday").splitlines() == [
        "Yesterday",
        f"12:00  claude  chat  {chat.id}",
        "       Asked   Add refunds with [redacted]",
        "       Then    Test it",
        "       Edited  src/pay.py",
        "       Said    Done.",
        "       Ended   It finished its turn.",
    ]


def test_a_chat_of_several_days_has_an_entry_for_each(acm, project):
    turns = [turn("Plan", noon(3), "a.md"), turn("Book", noon(2), "b.md"), turn("Pay", noon(1))]
    CodexChat(project, turns, "limit")
    assert [(day["asked"], day.get("files"), day.get("ended")) for day in days(acm)] == [
        (["Plan"], ["a.md"], None),
        (["Book"], ["b.md"], None),
        (["Pay"], None, "limit"),
    ]
    date = f"{datetime.now() - timedelta(days=2):%Y-%m-%d}"
    assert [(day["asked"], day.get("ended")) for day in days(acm, date)] == [(["Book"], None)]
    assert [day["asked"] for day in days(acm, "--since", date)] == [["Book"], ["Pay"]]
    assert days(acm, "2", "days", "ago") == days(acm, date)
    assert days(acm, "--today") == []


def test_a_long_day_keeps_its_first_requests_and_its_last(acm, project):
    CodexChat(project, [turn(f"Step {n}", noon(1) + 60 * n) for n in range(9)])
    (day,) = days(acm)
    assert (day["asked"], day["more_asked"]) == (["Step 0", "Step 1", "Step 2", "Step 8"], 5)
    assert re.search(r"Step 2\n.*\(5 more requests\)\n.*Step 8", acm("log"))


def test_the_limit_keeps_the_chats_that_were_used_last(acm, project):
    for age in (1, 2, 3):
        CodexChat(project, [turn(f"{age} days ago", noon(age))]).path.touch()
    assert [day["asked"] for day in days(acm, "--limit", "2")] == [["2 days ago"], ["1 days ago"]]
    assert "`--limit` shows more" in acm("log", "--limit", "2")
    assert "`--limit`" not in acm("log", "--limit", "3")


def test_chats_stand_among_records_and_jobs_and_are_filtered_like_them(acm, project, standin):
    standin("claude", do.transcript({"user": "[acm job j_0123] Pack"}), do.say("Packed."))
    CodexChat(project, [turn("Plan", noon(1))])
    acm("delegate", "claude", "Pack")
    acm("record", "test", "Ran", "Green")
    assert re.findall(r"(?m)^\d\d:\d\d  \w+  (\w+)", acm("log"))[1:] in (
        ["job", "chat"],
        ["test", "chat"],
    )
    assert "Green" not in acm("log", "--type", "chat")
    assert days(acm, "--type", "job") == days(acm, "--agent", "claude") == []


def test_a_job_in_the_log_has_its_files_and_says_once_it_is_merged(acm, standin):
    standin("claude", do.edit("plan.md"), do.say("Planned."))
    (job,) = acm.json("delegate", "claude", "Plan", "--worktree")["jobs"]
    assert re.search(r"Edited +plan.md\n +Result +done\n", acm("log"))
    acm("job", job["id"], "merge")
    assert re.search(r"Result +done; merged\n", acm("log"))


def test_the_log_counts_its_entries_only_if_it_cannot_list_them_all(acm):
    acm("record", "test", "Ran", "Red")
    acm("record", "test", "Ran again", "Green")
    assert "In all" not in acm("log")
    assert "In all, trip has 2 test records." in acm("log", "--limit", "1")


def test_a_chat_that_only_the_archive_has_is_in_the_log(acm, project):
    chat = CodexChat(project, [turn("Plan", noon(1), "a.md")])
    before = days(acm, "yesterday")
    acm("index")
    chat.path.unlink()
    assert days(acm, "yesterday") == before != []


def test_the_log_keeps_to_the_settings_on_chats(acm, project):
    CodexChat(project, [turn("Plan the merger", noon(1))])
    acm("config", "agents", "codex")
    for flags in ([], ["--all"]):
        shown = acm("log", "--harness", "claude", *flags)
        assert "merger" not in shown
        assert "acm config agents" in shown
    acm("config", "exclude", project)
    assert "merger" not in acm("log") + acm("log", "--all") + acm("chats", "--all")


# Across projects, and from the home folder


@pytest.fixture
def two_projects(project, tmp_path):
    here = CodexChat(project, [turn("Plan the trip", noon(3))])
    here.path.touch()
    return here, ClaudeChat(make_repo(tmp_path / "blog"), [{"user": "Write the post"}])


def firsts(acm, *flags):
    return [chat["first"] for chat in acm.json("chats", *flags).get("chats", [])]


def test_chats_takes_all_and_since(acm, two_projects, tmp_path):
    assert firsts(acm) == ["Plan the trip"]
    assert firsts(acm, "--all") == ["Write the post", "Plan the trip"]
    assert firsts(acm, "--all", "--since", "1d") == ["Write the post"]
    assert firsts(acm, "--since", "1d") == []
    assert str(tmp_path / "blog") in acm("chats", "--all")


def test_chats_takes_an_agent_and_says_where_one_was_continued(acm, connect, project):
    chat = CodexChat(project, [{"user": "Plan the trip"}], "limit")
    claude = connect("claude", ClaudeChat(project, [{"user": "Continue"}]).id)
    claude.call("resume", chat=chat.id)
    assert firsts(acm, "codex") == firsts(acm, "--source", "codex") == ["Plan the trip"]
    assert "  Plan the trip\n  continued in claude\n" in acm("chats")


def test_the_home_folder_sees_every_project(acm, home, two_projects):
    at_home = acm.using(cwd=home)
    chat = two_projects[1].id
    assert firsts(at_home) == ["Write the post", "Plan the trip"]
    assert [day["project"] for day in days(at_home)] == ["trip", "blog"]
    assert "> Write the post" in at_home("read", chat[:8])
    assert "> Write the post" in at_home("resume", chat[:8])
    assert chat in at_home("search", "post")


def test_but_not_past_the_agents_that_a_project_allows(acm, home, two_projects):
    acm("config", "agents", "codex")
    at_home = acm.using(cwd=home, flags=("--harness", "claude"))
    chat = two_projects[0].id
    for line in (["chats"], ["read", chat], ["resume", chat]):
        assert "acm config agents" in at_home.run(*line, code=1).stderr


def test_a_global_note_can_be_handled_from_the_home_folder(acm, home):
    at_home = acm.using(cwd=home)
    own = remember(acm, "Answer in this project")
    old = remember(at_home, "Answer briefly", "--scope", "global")
    new = remember(at_home, "Answer very briefly", "--supersedes", old)
    assert texts(at_home) == ["Answer very briefly"]
    assert at_home.json("read", new)["scope"] == "global"
    assert new in at_home("search", "briefly")
    at_home("mark", new, "retracted")
    at_home("forget", new, "--yes")
    assert texts(acm) == ["Answer in this project"]
    assert "--repo" in at_home.run("mark", own, "retracted", code=1).stderr
    assert "--scope global" in at_home.run("note", "Use tabs", code=1).stderr


# acm read CHAT


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_whole_chat_is_printed_as_markdown(acm, project, is_indexed):
    actions = [{"edit": "a.py"}, {"run": f"curl {TOKEN}", "output": "```boom", "exit": 2}]
    turns = [{"user": "Fix it\n# Not a heading", "assistant": "Fixed.", "actions": actions}]
    turns += [{"user": f"Step {n}: " + "word " * 20, "assistant": "Done."} for n in range(400)]
    chat = CodexChat(project, turns).id
    if is_indexed:
        acm("index")
    shown = acm("read", chat[:8])
    assert re.findall(r"(?m)^#.*", shown) == ["# Fix it # Not a heading"]
    assert re.findall(r"(?m)^\*\*\w+\*\* #(\d+)", shown) == [str(n) for n in range(1, 805)]
    assert "**edited** #2\n> a.py\n\n**ran** #3 (exit 2)\n> ````\n> $ curl [redacted]\n" in shown
    assert "next" in acm.json("read", chat)


def test_a_long_note_is_printed_whole(acm):
    text = "京" * 15_000
    assert text in acm("read", remember(acm, text))


def test_a_chat_that_has_only_a_handoff_is_listed_by_the_one_that_it_continues(acm, project):
    first = CodexChat(project, [{"user": "Add refunds"}], at=time.time() - 600)
    ClaudeChat(project, [{"user": acm("resume", first.id), "assistant": "On it."}])
    (listed,) = acm.json("chats", "claude")["chats"]
    assert listed["first"] == f"Continues codex:{first.id}"
    assert days(acm, "--agent", "claude")[0]["asked"] == [listed["first"]]


def test_such_a_chat_is_shown_with_what_its_thread_is_about(acm, connect, project):
    first = CodexChat(project, [{"user": "Add refunds"}], at=time.time() - 600)
    sequel = ClaudeChat(project, [{"user": acm("resume", first.id), "assistant": "On it."}])
    connect("claude", sequel.id).call("resume", chat=first.id)
    assert "about: Add refunds" in acm("chats", "claude")


def test_a_removed_worktrees_chat_is_shown_under_its_project(acm, project, home, tmp_path):
    side = tmp_path / "side"
    git(project, "worktree", "add", "--quiet", side)
    ClaudeChat(side, [{"user": "Plan the ferry"}])
    acm("chats")
    git(project, "worktree", "remove", side)
    anywhere = acm.using(cwd=home)
    (hit,) = anywhere.json("search", "ferry")["hits"]
    (chat,) = anywhere.json("chats")["chats"]
    assert hit["project"] == chat["project"] == str(project)
    assert "Plan the ferry" in anywhere("read", hit["id"], "--repo", hit["project"])
