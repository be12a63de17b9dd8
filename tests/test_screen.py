"""Output on a terminal: its width, its colours and the pager. And no advice that is for models."""

import re
import shlex
import shutil

import pytest

from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.repos import write
from support.sandbox import SYSTEM_PATH
from support.screen import on_terminal, width_of, without_colours
from support.sharing import remember
from support.tmux import Tmux

WORDS = "Compare the overnight ferries between Kyushu and Shikoku before booking anything. "
LONG = WORDS * 6
UNSPACED = "京都の旅館を比較してください" * 8


@pytest.fixture
def busy(acm, project, standin):
    """Fill a project with long texts, and return commands that show all of them."""
    turn = {"user": LONG, "assistant": f"{UNSPACED}\n\t{LONG}", "actions": [{"run": LONG}]}
    chat = CodexChat(project, [turn], "limit", branch="ferries/" + "and-trains-" * 9).id
    ClaudeChat(project, [{"user": UNSPACED}])
    note = remember(acm, LONG, "--sources", f"{chat}#1")
    record = acm.json("record", "test", LONG, LONG)["id"]
    standin("gemini", do.edit("plan.md", LONG), do.replay("denied"))
    job = acm.json("delegate", "gemini", LONG, "--worktree")["jobs"][0]["id"]
    lines = ["", "chats", "search overnight ferries", "log", "notes", "context", "jobs", "usage"]
    lines += [f"read {name}" for name in (chat, note, record, job)]
    return [*lines, f"resume {chat}", f"job {job} diff", f"watch {job}", "config", "review"]


@pytest.mark.parametrize("columns", [80, 120])
def test_nothing_is_wider_than_the_screen_or_broken_within_a_word(acm, busy, columns):
    whole = set(re.findall(r"\w+", WORDS))
    broken = {word[:length] for word in whole for length in range(4, len(word))} - {"book", "over"}
    for line in busy:
        shown = without_colours(on_terminal(acm, *line.split(), columns=columns))
        assert [row for row in shown.splitlines() if width_of(row) > columns] == [], line
        assert set(re.findall(r"(?m)(\w+)…?$", shown)) & broken == set(), line
    for line, state in (("jobs", "needs_approval"), ("chats", "limit"), ("", "needs_approval")):
        assert f"  {state}  " in without_colours(on_terminal(acm, *line.split(), columns=columns))


def test_folding_loses_no_word_and_a_pipe_gets_none_of_it(acm):
    text = f"{LONG}{UNSPACED} https://example.com/{'a-long-name/' * 12}{'x' * 100}"
    remember(acm, text)
    assert acm("notes").startswith(f"• {text}\n")
    shown = without_colours(on_terminal(acm, "notes", columns=40))
    assert "".join(text.split()) in "".join(shown.split())
    assert max(map(width_of, shown.splitlines())) <= 40


def test_an_error_is_folded_too_but_not_within_a_command(acm):
    assert on_terminal(acm, "recall", columns=49, code=2).splitlines() == [
        "acm: 'recall' is not a command. Did you mean",
        "`acm search`? `acm --help` lists the commands.",
    ]


def test_matches_are_highlighted(acm):
    remember(acm, "Retries use retryJitter, capped at 30 s, in 京都駅")
    shown = on_terminal(acm, "search", "the", "jitter", "retry", "cap", "京都")
    assert re.findall(r"\x1b\[1;33m(.*?)\x1b", shown) == [
        "Retries",
        "retryJitter",
        "capped",
        "京都",
    ]
    assert "\x1b" not in acm("search", "jitter")


def test_a_hit_shows_the_command_that_opens_it(acm, project, home):
    CodexChat(project, [{"user": "Plan the trip", "assistant": "Take the ferry at nine."}])
    remember(acm, "The ferry is blue")
    for place in (acm, acm.using(cwd=home)):
        commands = re.findall(r"`acm (read .*)`", place("search", "ferry"))
        opened = [place(*shlex.split(command)) for command in commands]
        assert opened[0].startswith("The ferry is blue\n")
        assert "> Take the ferry at nine." in opened[1]


def test_a_notes_text_comes_before_its_sources(acm, project):
    chat = CodexChat(project, [{"user": "Never fly"}]).id
    shown = acm("read", remember(acm, "We go by train", "--sources", f"{chat}#1"))
    assert shown.startswith("We go by train\n")
    assert f"• Never fly\n  you · `acm read {chat}#1`" in shown


# The pager


@pytest.fixture
def paged(acm, sandbox):
    """Return the command line with a long note, and a pager that marks each line."""
    remember(acm, "\n".join(f"Line {number}" for number in range(60)))
    return acm.using(env={"PAGER": "sed 's/^/paged /'", "TERM": "xterm"})


def test_only_long_output_for_a_person_goes_to_the_pager(paged):
    assert "paged   Line 59" in on_terminal(paged, "notes", rows=24)
    assert "paged" not in on_terminal(paged, "notes", rows=100)
    assert "paged" not in paged("notes")
    assert "paged" not in on_terminal(paged, "notes", "--json", rows=2)
    assert "paged" not in on_terminal(paged.using(env={"CLAUDECODE": 1}), "notes", rows=24)


@pytest.mark.parametrize("pager", ["", "no-such-pager", "'unclosed", None])
def test_without_a_pager_all_is_printed(paged, pager):
    assert "\n  Line 59" in on_terminal(paged.using(env={"PAGER": pager}), "notes", rows=24)


def test_less_shows_the_colours_and_outlives_ctrl_c(paged, sandbox):
    less = shutil.which("less", path=SYSTEM_PATH)
    if not less:
        pytest.skip("less is not installed")
    (sandbox.bin / "less").symlink_to(less)
    tmux = Tmux("user")
    line = f'trap : INT; {shlex.join(paged.argv("notes"))}; echo "exit $?"; sleep 600'
    tmux("new-session", "-d", "-s", "user", "-y", 24, "-c", paged.cwd, "sh", "-c", line)
    assert "Line 59" not in tmux.shows("user", "Line 20")
    tmux("send-keys", "-t", "user", "C-c")
    tmux("send-keys", "-t", "user", "Escape", "Escape", "G")
    assert "ESC" not in tmux.shows("user", "Line 59", "just now")
    tmux("send-keys", "-t", "user", "q")
    tmux.shows("user", "exit 0")


# Advice


@pytest.mark.parametrize(
    ("steps", "for_person", "for_model"),
    [
        ([do.replay("denied")], "If you agree", "Put this to the user"),
        ([do.say("QUESTION: Where?")], "Answer with `acm job", "ask the user"),
        ([do.stderr("Not logged in"), do.exit(1)], "Run `codex` and log in", "Ask the user"),
        ([do.exit(1)], "go on with `acm job", "Check its partial work"),
    ],
    ids=["denied", "blocked", "logged-out", "failed"],
)
def test_a_person_gets_advice_of_their_own(acm, connect, standin, steps, for_person, for_model):
    standin("codex", *steps)
    shown = acm("delegate", "codex", "Write the page")
    job = shown.split()[0]
    for text in (shown, acm("read", job), acm("watch", job)):
        assert for_person in text
        assert "the user" not in text
    assert for_model in connect().call("read", id=job)["advice"]


def test_a_hold_is_answered_in_a_few_words(acm, connect, project):
    write(project / "a.py", "")
    remember(acm, "Use tabs")
    assert acm("context", "--hold", "a.py") == "Held files\na.py  you\n"
    assert acm("context", "--release", "a.py") == "Released a.py.\n"
    connect("codex").call("context", hold=["a.py"])
    refusal = acm("context", "--hold", "a.py")
    assert "`acm context --release PATH`" in refusal
    assert "the user" not in refusal


def test_what_is_over_is_not_offered_again(acm, standin):
    standin("codex", do.edit("a.md"), do.say("Written."))
    standin("claude", do.say("Looks right."))
    job = acm.json("delegate", "codex", "Write it", "--worktree")["jobs"][0]["id"]
    shown = acm("delegate", "claude", "--review", job[:6])
    assert "sends this review back" in shown
    assert "Merged, as uncommitted changes" in acm("job", "merge", job)
    assert acm("job", job, "merge") == f"{job} has been merged already.\n"
    assert "review back" not in acm("read", shown.split()[0])
    assert acm("wait").startswith("No job is at work.")
    assert f"Did     Review {job}.\n" in acm("log")


def test_a_cancelled_job_asks_nothing_and_its_work_is_named_before_it_goes(acm, standin):
    standin("claude", do.edit("db.py", "port = 1\n"), do.say("QUESTION: Which port?"))
    job = acm.json("delegate", "claude", "Pick one", "--worktree")["jobs"][0]["id"]
    assert "Which port?" in acm("jobs")
    assert f"`acm forget {job}`" in acm("job", job, "cancel")
    assert "Which port?" not in acm("jobs")
    refused = acm.run("forget", job, stdin="n\n", code=1).stderr
    assert "The job changed db.py." in refused and "--yes" not in refused
    assert "--yes" in acm.run("forget", job, stdin="", code=1).stderr


def test_a_job_that_changed_nothing_is_not_said_to_have_work(acm, standin):
    standin("claude", do.say("There is nothing to do."))
    job = acm.json("delegate", "claude", "Look", "--worktree")["jobs"][0]["id"]
    assert "lists no changed file" in acm.run("forget", job, stdin="n\n", code=1).stderr


def test_ctrl_c_says_that_the_job_goes_on(acm, standin):
    standin("codex", do.sleep(60))
    job = acm.json("delegate", "codex", "Take long", "--seconds", "0")["jobs"][0]["id"]
    tmux = Tmux("user")
    line = f'trap : INT; {shlex.join(acm.argv("wait"))}; echo "exit $?"; sleep 600'
    tmux("new-session", "-d", "-s", "user", "-c", acm.cwd, "sh", "-c", line)
    tmux.shows("user", "codex:")
    tmux("send-keys", "-t", "user", "C-c")
    assert f"{job} goes on." in tmux.shows("user", "exit 130")
    assert f"`acm job {job} cancel`" in acm.run("forget", job, "--yes", code=1).stderr
    assert acm.json("job", job, "cancel")["jobs"][0]["state"] == "cancelled"
