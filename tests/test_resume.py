"""Continuing a chat.

Which one, what the handoff holds, what is taken over, and reading what was left out.
"""

import re
import shlex
import time

import pytest

from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.reading import cursor_chat, cursor_user, simple_chat
from support.repos import commit, git, write

SECRET = "ghp_" + "Ab1" * 12
FAILING = {"run": "make test", "output": "2 failed", "exit": 1}


@pytest.fixture
def claude(connect):
    return connect("claude")


def worked(folder, *actions, ending="done"):
    return CodexChat(folder, [{"user": "Plan the trip", "actions": actions}], ending).id


def choices(result):
    assert "messages" not in result
    return {chat["chat"] for chat in result["choose"]}


def said(result):
    return [message["text"] for message in result["messages"]]


# Which chat


def test_with_no_chat_the_error_says_where_to_look(claude):
    assert "chats" in claude.error("resume")["message"]


def test_with_several_the_agent_is_told_to_ask_and_nothing_is_taken_over(claude, project):
    chats = {worked(project, ending="limit"), simple_chat("gemini", project, "Book hotels")}
    result = claude.call("resume")
    assert choices(result) == chats
    assert [(one["agent"], one["first"], one["ended"]) for one in result["choose"]] == [
        ("codex", "Plan the trip", "limit"),
        ("gemini", "Book hotels", "done"),
    ]
    assert all(one["updated"] for one in result["choose"])
    assert "ask" in result["next"].lower()
    assert "thread" not in claude.call("context")


def test_source_and_about_narrow_the_choice(claude, project):
    trip, login = (
        simple_chat("codex", project, "Plan the trip"),
        simple_chat("codex", project, "Fix the login page"),
    )
    other = simple_chat("gemini", project, "Price the trip", "The ryokan is 90 €, says 京都駅.")
    assert claude.call("resume", source="gemini")["chat"] == other
    assert choices(claude.call("resume", source="codex")) == {trip, login}
    assert claude.call("resume", about="the Codex chat about the trip")["chat"] == trip
    assert claude.call("resume", source="codex", about="logins")["chat"] == login
    assert claude.call("resume", about="ryokan")["chat"] == other
    assert claude.call("resume", about="京都")["chat"] == other
    assert choices(claude.call("resume", about="trip")) == {trip, other}
    assert choices(claude.call("resume", about='zebra" OR (*')) == {trip, login, other}
    assert claude.error("resume", source="copilot")["error"] == "not_found"


def test_about_finds_a_chat_that_is_too_old_to_be_offered(claude, project):
    old = ClaudeChat(project, [{"user": "Migrate the invoices"}], at=time.time() - 20 * 86400)
    for number in range(25):
        ClaudeChat(project, [{"user": f"Fix bug {number}"}])
    assert old.id not in choices(claude.call("resume"))
    assert claude.call("resume", about="invoices")["chat"] == old.id


def test_a_chat_is_named_by_its_id_or_a_unique_prefix(claude, project, tmp_path):
    for name, folder in [
        ("abc-1", project),
        ("abc-12", project),
        ("abd-1", project),
        ("xyz-1", tmp_path),
    ]:
        ClaudeChat(folder, [{"user": "go"}], id=name)
    assert [claude.call("resume", chat=name)["chat"] for name in ("abc-1", "abd")] == [
        "abc-1",
        "abd-1",
    ]
    assert "abc-12" in claude.error("resume", chat="ab")["message"]
    assert [claude.error("resume", chat=name)["error"] for name in ("xyz-1", "../abc-1", "%")] == [
        "not_found"
    ] * 3


def test_the_callers_own_chat_is_never_the_default(claude, project):
    ClaudeChat(
        project, [{"user": "Continue from Codex"}], "unfinished", id=claude.chat, at=time.time()
    )
    assert claude.error("resume")["error"] == "not_found"
    other = simple_chat("claude", project, "Plan the trip")
    assert claude.call("resume", source="claude")["chat"] == other
    assert claude.call("resume", about="continue from")["chat"] == other


def test_a_caller_that_cannot_be_told_is_not_handed_what_may_be_its_own_chat(connect, project):
    cursor = connect("cursor")
    cursor_chat(project, cursor_user("Continue where I left off"))
    assert cursor.error("resume")["error"] == "not_found"


def test_a_jobs_chat_is_marked_never_the_default_and_has_no_words_of_the_user(
    claude, project, standin
):
    person = simple_chat("gemini", project, "Plan the trip")
    standin("codex", do.transcript({"assistant": "Priced."}), do.say("Priced."))
    (job,) = claude.call(
        "delegate", summary="Prices", tasks=[{"to": "codex", "task": "Price the hotels"}]
    )["jobs"]
    assert {chat["chat"]: chat.get("job") for chat in claude.call("chats")["chats"]} == {
        person: None,
        job["chat"]: job["id"],
    }
    assert claude.call("resume")["chat"] == person
    assert claude.call("resume", about="hotels")["chat"] == person
    assert {message["role"] for message in claude.call("resume", chat=job["chat"])["messages"]} == {
        "summary",
        "assistant",
    }


# The handoff


def test_the_whole_handoff(claude, project):
    git(project, "switch", "--quiet", "--create", "feature/trains")
    for name in ("README.md", "web/京都 plan.md"):
        write(project / name, "changed\n")
    actions = [
        {"plan": [["Draft", "completed"], ["Test", "pending"]]},
        {"edit": "web/京都 plan.md"},
        FAILING,
    ]
    turns = [
        {"user": "Never use buses", "assistant": "Noted."},
        {"user": "Plan it", "actions": actions},
    ]
    chat = CodexChat(project, turns, "limit", branch="feature/trains")
    result = claude.call("resume")
    assert result.pop("thread")["name"] == "Never use buses"
    assert chat.id in result.pop("next")
    assert result == {
        "from": "codex",
        "chat": chat.id,
        "ended": "limit",
        "messages": [
            {"n": 1, "role": "user", "text": "Never use buses"},
            {"n": 2, "role": "assistant", "text": "Noted."},
            {"n": 3, "role": "user", "text": "Plan it"},
        ],
        "actions": [
            {"n": 5, "edit": "web/京都 plan.md"},
            {"n": 6, "command": "make test", "exit": 1, "output": "2 failed"},
        ],
        "files": ["web/京都 plan.md"],
        "plan": [{"text": "Draft", "done": True}, {"text": "Test", "done": False}],
        "failed": {"command": "make test", "exit": 1, "output": "2 failed"},
        "git": {"branch": "feature/trains", "uncommitted": ["README.md", "web/京都 plan.md"]},
    }


@pytest.mark.parametrize(
    ("after", "failed"),
    [([{"edit": "a.py"}], True), ([{"run": "cat a.py"}], True), ([{"run": "make test"}], False)],
)
def test_a_failed_command_is_reported_until_it_is_mended(acm, project, after, failed):
    assert ("failed" in acm.json("resume", worked(project, FAILING, *after))) == failed


def test_git_state_on_a_detached_head_with_a_rename(acm, project):
    git(project, "switch", "--quiet", "--detach")
    git(project, "mv", "README.md", "TRIP.md")
    assert acm.json("resume", worked(project))["git"] == {"uncommitted": ["README.md", "TRIP.md"]}


def test_files_are_relative_to_the_project_from_wherever_it_is_asked(acm, project, tmp_path):
    commit(project, {"web/a.js": "", "api/b.py": ""})
    chat = worked(
        project / "web",
        {"edit": "a.js"},
        {"edit": "../api/b.py"},
        {"edit": tmp_path / "c"},
        {"edit": "a.js"},
    )
    result = acm.using(cwd=project / "api").json("resume", chat)
    assert sorted(result["files"]) == [str(tmp_path / "c"), "api/b.py", "web/a.js"]
    assert "warning" not in result


def test_edits_in_another_worktree_bring_a_warning(acm, project, tmp_path):
    git(project, "worktree", "add", "--quiet", "-b", "trains", tree := tmp_path / "trains")
    chat = worked(tree, {"edit": "a.py"})
    here, there = acm.json("resume", chat), acm.using(cwd=tree).json("resume", chat)
    assert here["files"] == there["files"] == ["a.py"]
    assert str(tree) in here["warning"]
    assert "warning" not in there
    assert (here["git"]["branch"], there["git"]["branch"]) == ("main", "trains")


def test_secrets_reach_neither_the_handoff_nor_the_store(claude, project, state):
    actions = [
        {"plan": [[f"Use {SECRET}", "pending"]]},
        {"run": f"deploy {SECRET}", "output": SECRET, "exit": 1},
    ]
    chat = CodexChat(
        project, [{"user": f"Use {SECRET}", "assistant": f"Got {SECRET}", "actions": actions}]
    )
    for tool, arguments in [
        ("resume", {}),
        ("read", {"id": chat.id}),
        ("chats", {}),
        ("context", {}),
    ]:
        claude.call(tool, **arguments)
        assert "[redacted]" in claude.text
        assert "Ab1Ab1" not in claude.text
    assert not [path for path in state.glob("*.sqlite3*") if b"Ab1Ab1" in path.read_bytes()]


def test_everything_at_its_largest_still_fits(claude, project):
    names = [f"src/{'目录' * 10}/{number}.py" for number in range(300)]
    for name in names:
        write(project / name, "")
    actions = [
        *({"edit": name} for name in names),
        {"plan": [[name * 9, "pending"] for name in names]},
    ]
    actions += [{"run": "make " * 2000, "output": "错" * 9000, "exit": 1}]
    turns = [
        {"user": f"Step {number}. " + '"引"\n' * 300, "assistant": "好" * 2000}
        for number in range(30)
    ]
    CodexChat(project, [*turns, {"user": "Now finish", "actions": actions}], "limit")
    result = claude.call("resume")
    assert len(claude.text.encode()) <= 16_000
    assert said(result)[0].startswith("Step 0.")
    assert said(result)[-1] == "Now finish"
    assert names[-1] in result["files"]
    assert len(result["files"]) + result["more_files"] == 300
    assert result["omitted"]
    assert result["plan"]
    assert result["failed"]["exit"] == 1


def test_a_chat_can_be_resumed_again_after_its_agent_has_deleted_it(acm, project):
    chat = ClaudeChat(
        project, [{"user": "Plan it", "actions": [{"edit": "a.py"}, FAILING]}], "limit"
    )
    before = acm.json("resume")
    chat.path.unlink()
    assert acm.json("resume") == before


# Threads and holds


def test_resuming_joins_the_thread_and_takes_over_the_holds(connect, claude, project):
    codex = connect("codex", worked(project))
    thread = codex.call("context", thread="Trains", hold=["README.md"])["thread"]
    assert claude.call("resume")["thread"] == thread
    assert claude.call("context")["thread"] == thread
    told = codex.call("context", hold=["README.md"])
    assert [(one["agent"], one["chat"]) for one in told["continued"]] == [("claude", claude.chat)]
    assert [(one["path"], one["agent"]) for one in told["busy"]] == [("README.md", "claude")]
    codex.close()
    assert connect("copilot").call("context", hold=["README.md"])["busy"][0]["agent"] == "claude"


def test_a_chat_with_no_thread_gets_one_and_only_one(connect, claude, project):
    chat = worked(project)
    thread = claude.call("resume")["thread"]
    assert claude.call("resume")["thread"] == thread
    assert connect("copilot").call("resume")["thread"] == thread
    assert connect("codex", chat).call("context")["thread"] == thread


def test_resuming_reopens_a_closed_thread(connect, claude, project):
    codex = connect("codex", worked(project))
    codex.call("context", thread="Trains", done=True)
    assert "open_threads" not in connect().call("context")
    claude.call("resume")
    assert [thread["name"] for thread in connect().call("context")["open_threads"]] == ["Trains"]


def test_a_person_who_prints_a_handoff_takes_nothing_over(acm, connect, project):
    codex = connect("codex", worked(project))
    codex.call("context", hold=["README.md"])
    assert "Plan the trip" in acm("resume")
    assert not codex.call("context", hold=["README.md"]).keys() & {"busy", "continued"}


def test_the_users_words_survive_a_second_handoff_and_a_way_back(connect, claude, project):
    first = CodexChat(
        project, [{"user": "Never use buses", "assistant": "Noted.", "actions": [{"edit": "a"}]}]
    )
    claude.call("resume")
    ClaudeChat(project, [{"user": "Go on", "actions": [{"edit": "b"}]}], id=claude.chat)
    connect("codex", first.id).call("resume", chat=claude.chat)
    result = connect("copilot").call("resume", chat=claude.chat)
    assert [(one.get("chat"), one["text"]) for one in result["messages"]] == [
        (first.id, "Never use buses"),
        (first.id, "Noted."),
        (None, "Go on"),
        (None, "Done."),
    ]
    assert result["files"] == ["a", "b"]


# Reading what was left out


def pages(client, name):
    while name:
        page = client.call("read", id=name)
        assert len(client.text.encode()) <= 16_000
        yield from page["messages"]
        name = page.get("next")


@pytest.mark.parametrize("copied", [False, True])
def test_read_gives_every_message_once_page_by_page(claude, project, copied):
    texts = [
        f'{number} "京都"\n' * (5000 if number in (7, 8, 59) else 40) + "end"
        for number in range(60)
    ]
    chat = CodexChat(
        project, [{"user": a, "assistant": b} for a, b in zip(texts[::2], texts[1::2])]
    ).id
    if copied:
        claude.call("resume")
    for name, first, last in [
        (chat, 1, 60),
        (f"{chat[:8]}#8-40", 8, 40),
        (f"{chat}#55-999", 55, 60),
    ]:
        found = {}
        for message in pages(claude, name):
            found[message["n"]] = found.get(message["n"], "") + message["text"]
        assert found == dict(enumerate(texts[first - 1 : last], first))


def test_read_gives_the_whole_of_one_long_message(claude, project):
    text = "A long paste. " * 4000 + "end"
    chat = CodexChat(project, [{"user": "Before"}, {"user": text}]).id
    assert (
        "".join(message["text"] for message in pages(claude, f"{chat}#3") if message["n"] == 3)
        == text
    )


def test_read_pages_through_more_messages_than_one_page_can_count(claude, project):
    chat = ClaudeChat(project, ({"user": "a", "assistant": "b"} for _ in range(400))).id
    assert [message["n"] for message in pages(claude, chat)] == list(range(1, 801))


def test_positions_in_the_handoff_are_those_of_read(claude, project):
    chat = worked(project, {"edit": "a.py"}, {"call": "context"}, FAILING)
    everything = claude.call("read", id=chat)["messages"]
    assert [message["role"] for message in everything] == ["user", "edit", "command", "assistant"]
    assert "2 failed" in everything[2]["text"]
    for message in claude.call("resume")["messages"]:
        assert message in claude.call("read", id=f"{chat}#{message['n']}")["messages"]


def test_read_refuses_positions_that_are_not_there(claude, project):
    chat = worked(project)
    assert "1 to 2" in claude.error("read", id=f"{chat}#3")["message"]
    for place in ("#2-1", "#x", "#-1", "#" + "9" * 30):
        assert claude.error("read", id=chat + place)["error"] in ("not_found", "bad_argument")


def test_a_missing_folder_for_out_is_not_taken_for_a_full_disk(acm, project, tmp_path):
    folder = tmp_path / "missing/fullstack"
    message = acm.run("resume", worked(project), "--out", folder / "x.json", code=1).stderr
    assert str(folder) in message
    assert [
        word for word in ("space", "disk") if word in message.replace(str(folder), "").lower()
    ] == []


def test_the_command_names_unreadable_stores_apart_from_the_handoff(acm, project, home):
    write(home / ".local/share/opencode/opencode.db", "not a database " * 100)
    done = acm.run("resume", worked(project))
    assert "opencode.db" in done.stderr
    assert "Plan the trip" in done.stdout and "opencode.db" not in done.stdout


@pytest.mark.parametrize("count", [1, 2])
def test_it_says_when_no_chat_is_about_what_was_asked(acm, project, count):
    for _ in range(count):
        ClaudeChat(project, [{"user": "Fix the login page", "assistant": "Fixed."}])
    miss = 'No chat was found about "refunds"'
    assert miss in acm.json("resume", "--about", "refunds")["warning"]
    assert miss in acm("resume", "--about", "refunds", code=1)
    assert miss in acm("resume", "--about", "refunds", "--out", "saved.json", code=1)
    assert not (project / "saved.json").exists()
    assert "warning" not in acm.json("resume", "--about", "login")


def test_an_agent_may_be_named_as_setup_takes_it(acm, project):
    chat = ClaudeChat(project, [{"user": "Add refunds", "assistant": "Added."}])
    assert acm.json("resume", "claude-code")["chat"] == chat.id


def test_the_command_that_names_one_of_several_chats_keeps_the_flags(acm, project, tmp_path):
    for _ in range(2):
        ClaudeChat(project, [{"user": "Add refunds", "assistant": "Added."}])
    out = tmp_path / "my trip.json"
    (command,) = re.findall(r"`acm (.*)`", acm.run("resume", "--out", out, code=1).stdout)
    acm(*shlex.split(command))
    assert "Add refunds" in out.read_text()


def test_a_list_that_goes_where_a_handoff_was_meant_to_is_remarked_on(acm, project):
    for _ in range(2):
        ClaudeChat(project, [{"user": "Add refunds", "assistant": "Added."}])
    assert "No handoff was made" in acm.run("resume", "--about", "refunds").stderr
    assert "problems" not in acm.json("resume", "--about", "refunds")


def test_a_subject_or_a_file_in_place_of_a_chat_gets_its_flag(acm):
    assert "--about WORDS" in acm.run("resume", "refunds", code=1).stderr
    assert "--from FILE" in acm.run("resume", "refunds.json", code=1).stderr


def test_an_agent_in_the_wrong_place_gets_the_right_command(acm):
    assert "`acm resume codex`" in acm.run("resume", "--from", "codex", code=1).stderr
    assert "`acm resume codex --in pi`" in acm.run("resume", "codex", "pi", code=2).stderr
