"""What a job's report shows: the files that really changed, commands, flags and tokens."""

import json
import re
import time

import pytest

from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.faults import UNPRIVILEGED, under
from support.jobs import WORKERS, Boss, Gate
from support.repos import commit, git, make_repo, write
from support.sandbox import until


@pytest.fixture
def boss(acm):
    return Boss(acm)


def flagged(job, words):
    return any(words in flag for flag in job.get("flags", ()))


@pytest.mark.parametrize("agent", WORKERS)
def test_files_commands_and_tokens(boss, standin, agent):
    steps = [
        do.edit("plan.md"),
        do.edit("claimed.md", None),
        do.run("echo hi > shell.md"),
        do.command("make", "no", 2),
    ]
    standin(agent, *steps, do.say("Done."))
    job = boss.run(agent)
    assert (job["state"], job["files"]) == ("done", ["plan.md", "shell.md"])
    assert "unattributed" not in job
    assert [command["command"] for command in job["commands"]] == ["echo hi > shell.md", "make"]
    if agent != "gemini":  # whose stream has no exit codes
        assert [command["exit"] for command in job["commands"]] == [0, 2]
        assert flagged(job, "last command failed")
    assert job.get("tokens") == (
        None if agent in ("cursor", "copilot") else {"input": 1200, "output": 40}
    )


@pytest.mark.parametrize(
    "shell",
    [
        r'"C:\\Windows\\System32\\WindowsPowerShell\\v1.0\\powershell.exe" -Command',
        r'"C:\\Program Files\\PowerShell\\7\\pwsh.exe" -NoProfile -Command',
    ],
)
def test_codexs_commands_on_windows_are_given_without_their_shell(boss, standin, shell):
    item = {"type": "command_execution", "command": f"{shell} 'npm test'", "exit_code": 0}
    standin("codex", do.emit({"type": "item.completed", "item": item}), do.say("Ok."))
    assert boss.run("codex")["commands"] == [{"command": "npm test", "exit": 0}]


def test_a_worker_that_says_done_and_changed_nothing_is_flagged(boss, standin, project):
    write(project / "mine.md", "uncommitted\n")
    steps = [
        do.edit("plan.md", None),
        do.edit("README.md", "# Trip\n"),
        do.run("touch mine.md x; rm x"),
    ]
    standin("codex", *steps, do.say("done"))
    job = boss.run("codex")
    assert (job["state"], job.get("files")) == ("done", None)
    assert flagged(job, "changed nothing")


def test_only_the_last_commands_are_given_and_a_mended_failure_is_not_flagged(boss, standin):
    standin(
        "codex", do.edit("a.md"), *(do.command(f"step {n}", exit=int(n < 29)) for n in range(30))
    )
    job = boss.run("codex")
    assert job["commands"][-2:] == [
        {"command": "step 28", "exit": 1},
        {"command": "step 29", "exit": 0},
    ]
    assert len(job["commands"]) <= 10
    assert "flags" not in job


def test_every_kind_of_change_by_shell_counts(boss, standin, project):
    commit(
        project,
        dict.fromkeys(("gone", "old", "mode", "restored", "dirty", "left", "committed"), "text\n"),
    )
    for name in ("restored", "dirty", "left", "untracked"):
        write(project / name, "the user's\n")
    changes = (
        "rm gone; mv old new; chmod +x mode; git checkout -q restored;"
        " echo more >> dirty; ln -s nowhere link"
    )
    committing = "echo more >> committed; git commit -qm Work committed"
    standin("codex", do.run(f"{changes}; {committing}"), do.write('深い/a "b".md'))
    files = boss.run("codex")["files"]
    assert files == [
        "committed",
        "dirty",
        "gone",
        "link",
        "mode",
        "new",
        "old",
        "restored",
        '深い/a "b".md',
    ]
    assert git(project, "diff", "--cached", "--name-only") == ""


def test_ignored_files_count_only_when_edited(boss, standin, project):
    commit(project, {".gitignore": "*.o\n.env\n"})
    standin("codex", do.write("built.o"), do.edit(".env"))
    assert boss.run("codex")["files"] == [".env"]


@pytest.mark.parametrize("in_git", [False, True], ids=["no git", "no commit"])
def test_changes_are_found_without_a_commit(acm, standin, tmp_path, in_git):
    if in_git:
        git(tmp_path, "init", "--quiet")
    for name in ("kept", "gone", "changed"):
        write(tmp_path / name, "text\n")
    standin("codex", do.run("rm gone; echo more >> changed; mkdir sub; echo new > sub/new"))
    assert Boss(acm.using(cwd=tmp_path)).run("codex")["files"] == ["changed", "gone", "sub/new"]


def side_by_side(boss, standin, codex_steps, claude_steps):
    """Two jobs, both of which see all of the other's changes."""
    start, end = Gate(), Gate()
    workers = [
        standin(agent, start.step, *steps, do.run("true"), end.step)
        for agent, steps in (("codex", codex_steps), ("claude", claude_steps))
    ]
    boss.delegate({"to": "codex", "task": "One"}, {"to": "claude", "task": "Two"}, seconds=0)
    for worker in workers:
        worker.started()
    start.open()
    until(
        lambda: all(
            worker.runs[0].ran[-1:] and worker.runs[0].ran[-1]["line"] == "true"
            for worker in workers
        )
    )
    end.open()
    return boss.call("delegate_wait")["jobs"]


def test_jobs_in_one_tree_are_not_credited_with_each_others_files(boss, standin):
    codex, claude = side_by_side(
        boss, standin, [do.edit("plan.md"), do.run("echo hi > sh.md")], [do.edit("pack.md")]
    )
    assert (codex["files"], codex["unattributed"]) == (["plan.md", "sh.md"], ["pack.md"])
    assert (claude["files"], claude["unattributed"]) == (["pack.md"], ["plan.md", "sh.md"])


def test_reading_a_file_does_not_explain_its_change(boss, standin):
    reads = [
        do.command("cat README.md"),
        do.command("sed -n 1,20p README.md"),
        do.command("git diff README.md"),
    ]
    codex, claude = side_by_side(boss, standin, reads, [do.edit("README.md")])
    assert claude["files"] == ["README.md"]
    assert (codex.get("files"), codex.get("unattributed")) == (None, ["README.md"])


@pytest.mark.parametrize("who", ["another chat", "the caller"])
def test_what_a_chat_edits_meanwhile_is_unattributed(boss, standin, project, who):
    gate = Gate()
    worker = standin("codex", do.edit("plan.md"), gate.step)
    job = boss.start("codex")
    worker.started()
    write(project / "theirs.md", "text\n")
    turns = [{"user": "Go on", "assistant": "Written.", "actions": [{"edit": "theirs.md"}]}]
    if who == "the caller":
        ClaudeChat(project, turns, id=boss.chat, at=time.time())
    else:
        CodexChat(project, turns, at=time.time())
    gate.open()
    job = boss.ended(job)
    assert (job["files"], job["unattributed"]) == (["plan.md"], ["theirs.md"])


def test_touching_a_held_file_is_flagged_unless_the_caller_holds_it(boss, connect, standin):
    connect("gemini").call("context", hold=["docs"])
    boss.call("context", hold=["plan.md"])
    standin("codex", do.edit("docs/a.md"), do.edit("plan.md"))
    (flag,) = boss.run("codex")["flags"]
    assert "docs" in flag
    assert "gemini" in flag


def test_a_read_only_job_that_changed_files_is_flagged(boss, standin):
    standin("codex", do.edit("plan.md"))
    assert flagged(boss.run("codex", read_only=True), "read-only")


@pytest.mark.parametrize(("agent", "total"), [("codex", 1200), ("claude", 2400)])
def test_tokens_over_two_turns(boss, standin, agent, total):
    """Codex's own count is cumulative; the others count each run."""
    standin(agent)
    assert boss.control(boss.run(agent), "reply", "More")["tokens"]["input"] == total


def test_a_huge_report_fits_and_read_has_the_rest(boss, standin):
    answer = "".join(f"Line {number} 京都\n" for number in range(3000)).strip()
    standin(
        "codex",
        do.run("i=0; while [ $i -lt 1500 ]; do i=$((i+1)); : > a-long-name-$i; done"),
        do.say(answer),
    )
    job = boss.run("codex")
    assert len(boss.text.encode()) <= 16_000
    assert job["result"].startswith("Line 0")
    assert len(job["files"]) + job["cut"]["files"] == 1500
    text, page = "", {"next": job["id"]}
    while wanted := re.search(r"j_\w+\S*?(?=[\s`\"]|$)", page.get("next", "")):
        page = boss.call("read", id=wanted[0])
        assert len(boss.text.encode()) <= 16_000
        text += json.dumps(page, ensure_ascii=False)
    assert "Line 2999" in text
    assert "a-long-name-999" in text


def test_the_command_line_shows_the_evidence(acm, standin):
    standin(
        "codex",
        do.edit("plan.md"),
        do.command("make", "no", 2),
        do.say("All \x1b[31mdone.\x1b]0;title\x07"),
    )
    shown = acm("delegate", "codex", "Write plan.md")
    for part in ("codex", "done", "plan.md", "make", "last command failed", "codex resume"):
        assert part in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_the_index_hides_is_seen(boss, standin, project, flag):
    git(project, "update-index", flag, "README.md")
    standin("codex", do.run("echo more >> README.md"))
    assert boss.run("codex")["files"] == ["README.md"]


def test_an_edit_in_a_nested_repository_that_was_already_dirty_is_seen(boss, standin, project):
    make_repo(project / "vendor", {"lib.c": "one\n"})
    commit(project, {})
    write(project / "vendor/lib.c", "the user's\n")
    standin("codex", do.run("echo worker > vendor/lib.c"))
    assert boss.run("codex")["files"] == ["vendor/lib.c"]


@pytest.mark.parametrize(
    ("line", "ignored", "flags"),
    [
        ("rm -r data", ["data/"], None),
        ("mkdir __pycache__; touch __pycache__/a.pyc README.md", None, ["It changed nothing."]),
    ],
)
def test_a_change_among_ignored_files_is_not_nothing_unless_it_is_a_cache(
    boss, standin, project, line, ignored, flags
):
    commit(project, {".gitignore": "data/\n__pycache__/\n", "data/dev.db": "rows\n"})
    standin("codex", do.run(line))
    job = boss.run("codex")
    assert (job.get("ignored_files"), job.get("flags")) == (ignored, flags)


def test_a_job_is_not_said_to_be_idle_where_acm_could_not_look(acm, standin, project):
    (project / "database").mkdir(mode=0)
    standin("codex")
    (job,) = under(acm, UNPRIVILEGED).json("delegate", "codex", "Look")["jobs"]
    assert job["flags"] == ["No change was seen, but not every file could be watched."]
