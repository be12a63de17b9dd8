"""The two promises of compatibility.

What was written against a release keeps working, and what was stored with one still opens.

Add to the tables here, to data/result_keys.json and to stores/, and never take anything away.
"""

import json
import re
import shutil

import pytest

from support.repos import git, write
from support.sandbox import TESTS
from support.store import sql
from support.tour import Tour

# A star marks what is required.
TOOLS = {
    "context": "hold:array thread:string done:boolean full:boolean",
    "note_add": (
        "*text:string tier:string supersedes:string section:string scope:string sources:array"
    ),
    "note_mark": "*id:string *as:string reason:string",
    "note_search": "*query:string limit:integer in:string",
    "read": "*id:string",
    "chats": "source:string limit:integer",
    "resume": "source:string chat:string about:string",
    "record": (
        "*action_type:string *summary:string *outcome:string event_key:string metadata:object"
    ),
    "delegate": "*summary:string *tasks:array seconds:number",
    "delegate_wait": "seconds:number",
    "job": "*id:string *action:string text:string seconds:number",
}
TASK = (
    "*to:string *task:string done_when:string context:string model:string fallback:array"
    " worktree:boolean read_only:boolean minutes:number verify:string review:string"
)
CHOICES = {
    ("note_add", "tier"): "short long",
    ("note_add", "scope"): "project private global",
    ("note_mark", "as"): "confirmed useful unhelpful retracted pinned unpinned",
    ("note_search", "in"): "notes jobs records chats",
    ("record", "action_type"): (
        "setup code_change investigation review config_change test deploy blocked note"
    ),
    ("job", "action"): "reply cancel merge diff",
}
COMMANDS = {
    "setup [AGENTS…]": (
        "--scope --portable --dry-run --print --remove --no-hooks --trust-delegate --statusline"
        " --no-portable"
    ),
    "doctor": "",
    "chats": "--source --limit --all --since",
    "resume [CHAT]": "--source --about --in --out --from",
    "context": "--hold --thread --done --full --release",
    "note TEXT": "--tier --supersedes --section --scope --sources",
    "mark ID AS": "--reason",
    "notes": "--stale --history",
    "share": "--global",
    "search QUERY": "--limit --in --all",
    "read ID": "",
    "index": "--all",
    "record TYPE SUMMARY OUTCOME": "--event-key --metadata",
    "log [WHEN]": "--all --today --since --type --agent --limit",
    "delegate AGENT TASK": (
        "--done-when --context --model --fallback --worktree --read-only --minutes"
        " --verify --review --summary --seconds"
    ),
    "wait": "--seconds",
    "jobs": "--limit",
    "job ID ACTION [TEXT]": "--seconds",
    "status": "--chat",
    "usage": "",
    "tidy": "--with --seconds",
    "review [ID] [DECISION]": "",
    "config [KEY] [VALUE…]": "--unset --export",
    "backup": "--to",
    "restore FILE": "",
    "import [FILE]": "--scope",
    "completion SHELL": "",
    "forget TARGET": "--yes",
    "watch [JOB]": "",
}
COMMON = "--repo --home --profile --harness --json"
SETTINGS = "fallback max_jobs max_depth minutes panes distil exclude keep_days agents verify"


def check_schema(schema, pinned):
    arguments = dict(argument.lstrip("*").split(":") for argument in pinned.split())
    assert {name: schema["properties"][name]["type"] for name in arguments} == arguments
    assert set(schema.get("required", ())) <= set(re.findall(r"\*(\w+)", pinned))


def test_the_tools_keep_their_arguments(connect):
    schemas = {name: tool["inputSchema"] for name, tool in connect().tools().items()}
    for tool, pinned in TOOLS.items():
        check_schema(schemas[tool], f"{pinned} repo_path:string")
    check_schema(schemas["delegate"]["properties"]["tasks"]["items"], TASK)
    for (tool, argument), choices in CHOICES.items():
        assert set(choices.split()) <= set(schemas[tool]["properties"][argument]["enum"])


@pytest.mark.parametrize("usage", COMMANDS)
def test_the_commands_keep_their_arguments_and_flags(acm, usage):
    text = acm(usage.split()[0], "--help")
    assert text.startswith(f"usage: acm {usage} [")
    flags = set(f"{COMMANDS[usage]} {COMMON}".split())
    if usage.startswith("watch"):
        flags.remove("--json")  # every release has refused it
    assert flags <= set(re.findall(r"(?m)^  (--[\w-]+)", text))


def test_the_settings_keep_their_names(acm):
    assert set(SETTINGS.split()) <= {setting["key"] for setting in acm.json("config")["settings"]}


def test_the_results_keep_their_keys(acm, connect, standin):
    """The file has, for each tool or command, the keys under each path; "" is the result itself."""
    pinned = json.loads((TESTS / "data/result_keys.json").read_text())
    found = Tour(acm, connect, standin).take()
    missing = []
    for name, keys_by_path in pinned.items():
        for path, keys in keys_by_path.items():
            wanted = {f"{path}.{key}".lstrip(".") for key in keys.split()}
            missing += [f"{name}: {key}" for key in wanted - found[name]]
    assert missing == []


# Stores

CHAT = "11111111-1111-4111-8111-111111111111"
REQUEST = "Plan three days in 京都. Never book a night bus."
BUDGET = "The budget is 900 €, as README.md says."
STORES = sorted((TESTS / "stores").iterdir())
WAYS = ("open", "restore", "import")


@pytest.fixture(
    params=[(store, way) for store in STORES for way in WAYS], ids=lambda p: f"{p[0].name}-{p[1]}"
)
def stored(request, acm, project, state):
    """A released store, taken up in a clone of its project in each way that a user can."""
    store, way = request.param
    git(project, "remote", "add", "origin", "git@example.com:team/trip.git")
    if way == "open":
        shutil.copytree(
            store, state, ignore=lambda _, names: {*names} - {"memory.sqlite3", "chats.sqlite3"}
        )
    else:
        acm("status")
        acm(way, store / "backup.sqlite3")
    return acm


def test_a_released_store_opens_whole(stored, project):
    notes = {note["text"]: note for note in stored.json("notes", "--history")["notes"]}
    assert {
        text: (note.get("state"), note.get("scope"), note["by"]) for text, note in notes.items()
    } == {
        "The budget is 800 €.": ("replaced", None, "claude"),
        BUDGET: (None, None, "claude"),
        "Trains run all night.": ("retracted", None, "claude"),
        "Answer in British English.": (None, "global", "claude"),
        "My passport expires in May.": (None, "private", "claude"),
    }
    budget = stored.json("read", notes[BUDGET]["id"])
    assert (budget["section"], budget.get("stale"), len(budget["history"])) == ("Money", None, 2)
    assert budget["sources"] == [{"id": f"{CHAT}#1", "role": "user", "text": REQUEST}]
    assert "claude continued" in stored.json("read", budget["thread"])["text"]
    write(project / "README.md", "changed")
    assert stored.json("context")["stale"] == [{"id": budget["id"], "files": ["README.md"]}]

    record, job = stored.json("log")["entries"]
    assert stored.json("read", record["id"])["metadata"] == {"trains": 3}
    job = stored.json("read", job["id"])
    assert (job["state"], job["files"], job["text"]) == (
        "done",
        ["packing.md"],
        "packing.md lists an umbrella.",
    )

    for query, found in (
        ("budget", budget["id"]),
        ("umbrella", job["id"]),
        ("timetable", record["id"]),
    ):
        assert stored.json("search", query)["hits"][0]["id"] == found
    assert stored.json("search", "night bus")["hits"][0]["id"] == f"{CHAT}#1"
    handoff = stored.json("resume", CHAT)
    assert [message["text"] for message in handoff["messages"]] == [
        REQUEST,
        "Day 1 is Fushimi Inari.",
    ]
    assert (handoff["ended"], handoff["files"]) == ("limit", ["plan.md"])
    assert handoff["plan"] == [{"text": "Book the ryokan", "done": False}]
    assert handoff["failed"] == {"command": "make check", "exit": 2, "output": "no dates"}


def test_of_format_1s_threads_those_stay_listed_that_joined_chats_or_were_named(
    acm, project, state
):
    git(project, "remote", "add", "origin", "git@example.com:team/trip.git")
    state.mkdir()
    shutil.copy(STORES[0] / "memory.sqlite3", state)
    ((own, joining),) = sql(state, "SELECT project, name FROM threads WHERE named_after != ''")
    for name, named_after in (("codex in main", ""), ("Fix it", "codex:1"), ("Fares in May", "")):
        sql(state, "INSERT INTO threads VALUES (?, ?, ?, ?, 0, 1)", name, own, name, named_after)
        joined = "INSERT INTO members (project, chat, thread) VALUES (?, ?, ?)"
        sql(state, joined, own, f"codex:{name}", name)
    listed = acm.json("context", "--harness", "pi")["open_threads"]
    assert [thread["name"] for thread in listed] == [joining, "Fares in May"]


@pytest.mark.parametrize("store", STORES, ids=lambda store: store.name)
def test_a_released_context_file_reads(acm, project, store):
    write(project / ".context/CONTEXT.md", (store / "CONTEXT.md").read_bytes())
    (note,) = acm.json("notes")["notes"]
    assert (note["text"], note["by"], note["section"]) == (BUDGET, "claude", "Money")
    assert f"id: {note['id']} " in (store / "CONTEXT.md").read_text(encoding="utf-8")
