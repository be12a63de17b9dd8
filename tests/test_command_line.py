"""The command line: exit codes, common flags, and output safe on any terminal or pipe."""

import json
import os
import re
import shlex
import signal
import stat
import subprocess

import pytest

from support.chats import CodexChat
from support.repos import make_repo, write
from support.screen import on_terminal
from support.store import sql

CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
UNRULY = "kyoto \x1b[2J\x1b]0;title\x07\x1bc\x9b31m\x08\rgone"


def notes(acm):
    return [note["text"] for note in acm.json("notes").get("notes", ())]


# Exit codes


@pytest.mark.parametrize(
    ("line", "code", "named"),
    [
        ("frobnicate", 2, "frobnicate"),
        ("--frobnicate", 2, "frobnicate"),
        ("note", 2, "TEXT is required"),
        ("note a b", 2, "in quotes"),
        ("job merge j_0", 1, "no job j_0"),
        ("mark n_0", 2, "pinned"),
        ("note a --long", 2, "`--tier long`"),
        ("resume --to claude", 2, "`--in`"),
        ("chats --limt 3", 2, "`--limit`"),
        ("merge j_0", 2, "`acm job ID merge`"),
        ("update", 2, "replace"),
        ("log soon", 2, "yesterday"),
        ("delegate codex --fallback claude gemini", 2, "TASK is required"),
        ("config max_jobs 2 --export", 2, "--export"),
        ("setup --portable --no-portable", 2, "--no-portable"),
        ("note a --tier medium", 2, "long"),
        ("note a --colour red", 2, "--colour"),
        ("mark n_0 liked", 2, "confirmed"),
        ("search a --limit many", 2, "--limit"),
        ("wait --seconds nan", 2, "seconds"),
        ("record test a b --metadata {", 2, "metadata"),
        ('record test a b --metadata {"a":NaN}', 2, "metadata"),
        ("context --home", 2, "--home"),
        ("context --profile ../up", 2, "profile"),
        ("mcp extra", 2, "extra"),
        ("read n_0", 1, "n_0"),
        ("job j_0 cancel", 1, "j_0"),
        ("resume", 1, "no chat to continue"),
        ("context --hold ../a.py", 1, "../a.py"),
        ("context --repo missing", 1, "missing"),
        ("note a --home README.md", 1, "README.md"),
        ("note a --home README.md/state", 1, "README.md"),
    ],
)
def test_a_mistake_is_explained_on_stderr(acm, line, code, named):
    done = acm.run(*line.split(), code=code)
    assert named in done.stderr.splitlines()[-1] and done.stdout == ""


def test_a_failure_under_json_is_the_tools_object(acm, connect):
    assert acm.json("read", "n_0", code=1) == connect().error("read", id="n_0")


def test_the_home_folder_is_no_project_until_it_is_named(acm, home):
    assert "--repo" in acm.using(cwd=home).run("note", "Use tabs", code=1).stderr
    assert acm.json("note", "Use tabs", "--repo", home)["id"]


def test_a_deleted_working_folder_is_explained(acm, tmp_path):
    line = ["sh", "-c", 'rm -r "$PWD"; exec "$@"', "sh", *acm.argv("context")]
    done = subprocess.run(line, cwd=tmp_path, env=acm.environment(), capture_output=True, text=True)
    assert done.returncode == 1 and "--repo" in done.stderr and "Traceback" not in done.stderr


def test_ctrl_c_leaves_quietly(acm):
    watching = acm.start("watch")
    assert watching.stdout.readline()
    watching.send_signal(signal.SIGINT)
    assert watching.communicate(timeout=20)[1] == b"" and watching.returncode in (0, 130)


# The common flags


@pytest.mark.parametrize("form", ["before", "after", "between", "joined"])
def test_the_common_flags_go_anywhere(acm, tmp_path, state, form):
    values = {
        "--home": tmp_path / "st ate",
        "--profile": "work",
        "--repo": make_repo(tmp_path / "other"),
    }
    flags = [word for pair in values.items() for word in pair] + ["--harness", "codex", "--json"]
    joined = [f"{flag}={value}" for flag, value in values.items()] + ["--harness=codex", "--json"]
    line = {
        "before": [*flags, "note", "Use tabs"],
        "after": ["note", "Use tabs", *flags],
        "between": ["note", *flags, "Use tabs"],
        "joined": [*joined[:2], "note", "Use tabs", *joined[2:]],
    }[form]
    note = json.loads(acm(*line))["id"]
    assert acm.using(flags=flags[:6]).json("read", note)["by"] == "codex"
    assert not state.exists()
    assert notes(acm.using(flags=flags[:4])) == notes(acm.using(flags=flags[:2] + flags[4:6])) == []


def test_the_state_folder_is_the_flag_then_the_variable_then_the_default(acm, tmp_path, state):
    acm("note", "default")
    named = acm.using(env={"ACM_HOME": tmp_path / "variable"})
    named("note", "variable")
    named("note", "flag", "--home", tmp_path / "flag")
    for folder, text in (
        (state, "default"),
        (tmp_path / "variable", "variable"),
        (tmp_path / "flag", "flag"),
    ):
        assert sql(folder, "SELECT text FROM notes") == [(text,)]


def test_the_state_is_for_the_user_alone(acm, connect, project, state):
    CodexChat(project, [{"user": "Plan the trip"}])
    before = os.umask(0)
    try:
        connect().call("note_search", query="trip")
        acm("note", "Use tabs", "--profile", "work")
    finally:
        os.umask(before)
    paths = [state, *state.rglob("*")]
    assert {state / "memory.sqlite3", state / "chats.sqlite3"} <= set(paths)
    assert [
        path
        for path in paths
        if stat.S_IMODE(path.stat().st_mode) != (0o700 if path.is_dir() else 0o600)
    ] == []


def test_json_prints_the_tools_object(acm, connect, project):
    chat, client = CodexChat(project, [{"user": "Use tabs, 请"}]), connect()
    note = acm.json("note", "Use tabs, 请")["id"]
    acm("index")
    assert acm.json("read", note) == client.call("read", id=note)
    assert acm.json("read", f"{chat.id}#1") == client.call("read", id=f"{chat.id}#1")
    assert acm.json("search", "tabs", "--in", "notes") == client.call(
        "note_search", query="tabs", in_="notes"
    )
    assert acm.json("mark", note, "useful") == client.call("note_mark", id=note, as_="useful")
    assert acm("chats", "--json") == (client.call("chats") and client.text + "\n")
    assert acm.json("context")["notes"] == client.call("context")["notes"]


def test_json_on_a_terminal_is_indented_and_status_points_to_the_view(acm):
    shown = on_terminal(acm, "status")
    assert shown.startswith('{\n  "project": ')
    assert shown.endswith("}\nThat is for scripts. `acm` alone shows it for people.\n")
    assert json.loads(on_terminal(acm, "status", "--json")) == json.loads(acm("status"))


def test_status_is_always_json_and_gives_a_chats_thread(acm, connect):
    codex = connect("codex")
    thread = codex.call("context", thread="Hotels", hold=["a.py"])["thread"]
    assert "thread" not in json.loads(acm("status"))
    status = json.loads(acm("status", "--chat", codex.chat))
    assert status["thread"] == thread
    assert [(one["path"], one["agent"]) for one in status["held"]] == [("a.py", "codex")]


# Text in


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"LANG": None},
        {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0},
        {"PYTHONIOENCODING": "ascii"},
    ],
    ids=["utf-8", "none", "ascii", "ascii-streams"],
)
def test_text_round_trips_under_any_locale(acm, tmp_path, env):
    text, project = '只有中文 "café" 🚄\n\ttrue', make_repo(tmp_path / "旅", {"行程.md": "Kyoto"})
    odd = acm.using(env=env, cwd=project)
    odd("note", text)
    odd("note", "-", stdin=f"{text} 行程.md\n")
    assert "只有中文" in odd("search", "中文")
    odd("context", "--hold", "行程.md")
    write(project / "行程.md", "Osaka")
    picture = acm.using(cwd=project).json("context")
    assert sorted(note["text"] for note in picture["notes"]) == [text, f"{text} 行程.md"]
    assert [one["path"] for one in picture["held"]] == picture["stale"][0]["files"] == ["行程.md"]


def test_text_that_looks_like_something_else_stays_text(acm):
    plain = ["null", "true", "0", "- a list item", "--home is where it is kept"]
    for text in plain:
        acm("note", text)
    acm("note", "--tier", "long", "--", "--json")
    acm("note", "-", stdin=b"caf\xe9")
    acm("note", os.fsdecode(b"na\xefve"))
    assert sorted(notes(acm)) == sorted([*plain, "--json", "caf\ufffd", "na\ufffdve"])
    assert acm.json("search", "") == {}


@pytest.mark.parametrize(
    ("line", "task", "more"),
    [
        ("codex --fallback claude 'Bump it'", "Bump it", {"fallback": ["claude"]}),
        ("codex --fallback claude gemini Bump", "Bump", {"fallback": ["claude", "gemini"]}),
        ("codex Bump --fallback claude gemini", "Bump", {"fallback": ["claude", "gemini"]}),
        ("--fallback claude codex 'Bump it'", "Bump it", {"fallback": ["claude"]}),
        ("codex --fallback claude -", "From stdin", {"fallback": ["claude"]}),
        ("codex --review 'Mind the dates'", "Mind the dates", {"review": "uncommitted"}),
        ("codex --review --fallback claude 'Mind it'", "Mind it", {"review": "uncommitted"}),
        ("--review codex", None, {"review": "uncommitted"}),
        ("codex --review main", None, {"review": "main"}),
    ],
)
def test_a_flag_never_swallows_the_task(acm, project, state, standin, line, task, more):
    standin("codex")
    write(project / "README.md", "changed")
    acm("delegate", *shlex.split(line), stdin="From stdin")
    stored = json.loads(sql(state, "SELECT task FROM jobs")[0][0])
    assert {key: stored[key] for key in ("to", *more)} == {"to": "codex", **more}
    assert stored["task"] == task or (task is None and stored["task"].startswith("Review"))


def test_a_list_of_sources_leaves_the_note_its_text(acm, project):
    chat = CodexChat(project, [{"user": "Use tabs", "assistant": "Yes."}]).id
    note = acm.json("note", "--sources", f"{chat}#1", f"{chat}#2", "Tabs")["id"]
    opened = acm.json("read", note)
    assert (opened["text"], len(opened["sources"])) == ("Tabs", 2)


def test_a_search_needs_no_quotes(acm):
    for text in ("The jitter is random", "The jitter cap is 30", "A cap is a hat"):
        acm("note", text)
    assert acm.json("search", "jitter", "--limit", "2", "cap") == acm.json(
        "search", "jitter cap", "--limit", "2"
    )
    assert acm("search", "jitter", "cap").startswith("• The jitter cap is 30\n")


def test_a_search_says_when_no_hit_is_from_the_time_that_it_names(acm):
    acm("note", "The jitter cap is 30")
    assert acm("search", "jitter", "yesterday").startswith("Nothing was found from that time.")
    assert acm("search", "jitter", "today").startswith("• The jitter cap")


# Text out


def test_output_is_aligned_and_has_relative_times(acm, project):
    for first in ("Plan the trip", "Book the hotel"):
        CodexChat(project, [{"user": first}], "limit" if "trip" in first else "interrupted")
    lines = [line for line in acm("chats").splitlines() if "codex" in line]
    assert len(lines) == 2 and all(re.search(r"\b(59m|1h) ago", line) for line in lines)
    assert len({line.index(" main") for line in lines}) == 1


def test_colour_is_for_terminals_that_want_it(acm, project):
    CodexChat(project, [{"user": "Plan the trip"}], "limit")
    coloured, plain = (
        on_terminal(acm, "chats"),
        on_terminal(acm.using(env={"NO_COLOR": 1}), "chats"),
    )
    assert coloured != plain and re.sub(r"\x1b\[\d+m", "", coloured) == plain
    assert "\x1b" not in plain + acm("chats") + on_terminal(acm, "chats", "--json")


def test_remembered_text_cannot_drive_the_terminal(acm, project):
    turn = {
        "user": UNRULY,
        "assistant": UNRULY,
        "actions": [{"edit": UNRULY}, {"run": UNRULY, "exit": 1}],
    }
    chat = CodexChat(project, [turn], "limit", branch=UNRULY).id
    note = acm.json("note", UNRULY, "--section", UNRULY, "--harness", UNRULY)["id"]
    record = acm.json(
        "record", "test", UNRULY, UNRULY, "--metadata", json.dumps({UNRULY: {UNRULY: UNRULY}})
    )["id"]
    thread = acm.json("context", "--thread", UNRULY, "--hold", UNRULY)["thread"]["id"]
    lines = [
        "",
        "context",
        "notes",
        "search kyoto",
        "chats",
        f"resume {chat}",
        "log",
        "status",
        f"read {note} --json",
    ]
    for line in [*lines, *(f"read {id}" for id in (note, record, f"{chat}#1-4", thread))]:
        shown = acm(*line.split())
        assert "kyoto" in shown and not re.search(CONTROLS, shown), (line, shown)
    for line in (["read", UNRULY], [UNRULY], ["notes", UNRULY]):
        assert not re.search(CONTROLS, acm.run(*line, code=None).stderr), line
    assert acm.json("read", note)["text"] == UNRULY


@pytest.mark.parametrize("line", ["notes", "--help", "note --help", "read n_0 --json", "watch"])
def test_a_closed_pipe_is_no_error(acm, line):
    acm("note", "Use tabs")
    reader, writer = os.pipe()
    os.close(reader)
    command = acm.start(*line.split(), stdout=writer)
    os.close(writer)
    complaint = command.communicate(timeout=30)[1].decode()
    assert "BrokenPipe" not in complaint and "Traceback" not in complaint
    assert command.returncode in (0, 1)


@pytest.mark.parametrize("closing", ["<&-", ">&-", "2>&-"])
def test_a_closed_standard_stream_is_no_error(acm, closing):
    line = ["sh", "-c", f'exec "$@" {closing}', "sh", *acm.argv("note", "Use tabs")]
    done = subprocess.run(
        line, cwd=acm.cwd, env=acm.environment(), input="", capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, notes(acm)) == (0, "", ["Use tabs"])


def test_a_task_without_its_agent_is_told_what_is_missing(acm):
    assert "AGENT comes before the task" in acm.run("delegate", "Fix it", code=2).stderr


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("resume from codex", "`acm resume codex`"),
        ("resume codex claude", "`acm resume codex --in claude`"),
        ("job 3f9a", "j_3f9a"),
        ("wait j_3f9a", "`acm watch j_3f9a`"),
    ],
)
def test_a_form_that_people_guess_at_is_told_the_real_one(acm, typed, meant):
    assert meant in acm.run(*typed.split(), code=2).stderr
