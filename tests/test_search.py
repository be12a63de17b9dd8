"""note_search and read: what is found, in what order, and what opens a hit."""

import random
import time
from datetime import datetime, timedelta, timezone

import pytest

from support import samples
from support import standin as do
from support.chats import FORMS, ClaudeChat, CodexChat
from support.faults import assert_sound, query
from support.repos import git, make_repo

DAY = 86400


@pytest.fixture
def server(connect):
    return connect("gemini")


@pytest.fixture
def search(server):
    """search(query) gives the hits' texts, or another of their keys."""

    def search(query, key="text", **arguments):
        return [
            hit[key] for hit in server.call("note_search", query=query, **arguments).get("hits", ())
        ]

    return search


def add(server, text, **arguments):
    return server.call("note_add", text=text, **arguments)["id"]


SPELLINGS = {  # a text, and queries that must find it first
    "Call parseHTTPResponse before logging": [
        "parseHTTPResponse",
        "http response",
        "parse_http_response",
    ],
    "The user_id column is nullable": ["user_id", "userId"],
    "Routes live in src/api/routes.py today": ["src/api/routes.py", "routes.py"],
    "Blocked on POL-358 until legal replies": ["POL-358", "pol-358", "358"],
    "Blocked on POL-359 until finance replies": ["POL-359"],
    "The engine is written in C++": ["C++"],
    "The tools are written in C#": ["C#"],
    "The driver is written in C": ["C"],
    "Pass --no-verify with care": ["--no-verify"],
    "Meet at the café in Việt Nam": ["cafe", "café", "cafe\u0301", "viet"],
    "Die Straße ist gesperrt": ["strasse", "STRASSE"],
    "数据库连接使用Redis缓存": ["连接", "缓存", "redis", "Ｒｅｄｉｓ"],
    "設定ファイルを変更した": ["設定", "ファイル"],
    "서버를 재시작했다": ["서버"],
    "Сервер перезапущен вчера": ["СЕРВЕР"],
    "किताब मेज़ पर है": ["किताब"],
    "We are retrying the uploads": ["retry upload"],
    "To be or not to be": ["to be or not"],
}


@pytest.mark.parametrize("kind", ["note", "chat"])
def test_identifiers_paths_and_every_script_are_found(server, search, project, kind):
    for text in SPELLINGS:
        add(server, text) if kind == "note" else ClaudeChat(project, [{"user": text}])
    wanted = {asked: [text] for text, queries in SPELLINGS.items() for asked in queries}
    assert {asked: search(asked)[:1] for asked in wanted} == wanted


def test_a_plain_question_finds_the_note(server, search):
    answers = {
        "Which database do we use for the bookings?": "Bookings are stored in a Postgres database",
        "how do I run the tests": "Run tests with make check, never pytest directly",
        "Why was the upload failing?": "Uploads failed because the proxy caps bodies at 1 MB",
        "¿Dónde se guardan las facturas?": "Las facturas se guardan en el archivo",
        "我们用什么缓存？": "缓存统一使用Redis",
    }
    for text in answers.values():
        add(server, text)
    assert {question: search(question)[0] for question in answers} == answers


def test_a_question_finds_the_reply_that_does_not_repeat_it(search, project):
    filler = [
        {"user": f"Rename helper {number}", "assistant": f"Renamed {number}."}
        for number in range(20)
    ]
    asked = {
        "user": "Which port does the staging proxy listen on?",
        "assistant": "It is 8443, behind the balancer.",
    }
    ClaudeChat(project, [*filler, asked, *filler])
    assert asked["assistant"] in search("what is the port of the staging proxy")[:3]


def test_notes_jobs_records_and_chats_are_all_searched(server, search, project, standin):
    standin("codex", do.say("The zeppelin is moored."))
    chat = ClaudeChat(project, [{"user": "Paint the zeppelin"}])
    ids = {
        "notes": add(server, "The zeppelin is blue"),
        "jobs": server.call("delegate", summary="Moor", tasks=[{"to": "codex", "task": "Moor it"}])[
            "jobs"
        ][0]["id"],
        "records": server.call(
            "record", action_type="test", summary="Flew the zeppelin", outcome="Landed"
        )["id"],
        "chats": f"{chat.id}#1",
    }
    hits = server.call("note_search", query="zeppelin")["hits"]
    assert all({"id", "kind", "by", "at", "text"} <= hit.keys() for hit in hits)
    assert {hit["id"]: hit["by"] for hit in hits} == dict(
        zip(ids.values(), ["gemini", "codex", "gemini", "claude"])
    )
    for kind, id in ids.items():
        assert search("zeppelin", "id", in_=kind) == [id]
        assert "zeppelin" in str(server.call("read", id=id))


@pytest.mark.parametrize("agent", samples.EVERY)
def test_every_agents_chats_are_searched(server, project, agent):
    samples.install(project, agent)
    chats = server.call("chats")["chats"]
    assert chats
    for chat in chats[:6]:
        hits = server.call("note_search", query=chat["first"], limit=50)["hits"]
        assert {hit["by"] for hit in hits} == {agent}
        assert any(hit["text"].split()[:3] == chat["first"].split()[:3] for hit in hits), chat


def test_there_are_eight_short_hits_unless_asked_and_fifty_at_most(server, search, project):
    ClaudeChat(
        project, ({"user": f"{'前言' * 300} kiosk {number} {'后记' * 300}"} for number in range(70))
    )
    hits = search("kiosk")
    assert len(hits) == 8
    assert all("kiosk" in text and len(text) < 400 for text in hits)
    assert len(search("kiosk", limit=3)) == 3
    assert len(search("kiosk", limit=500)) == 50
    assert len(server.text.encode()) <= 16_000


def test_nothing_is_found_for_words_that_nobody_said(server, project):
    add(server, "The ferry leaves at nine")
    ClaudeChat(project, [{"user": "What is the plan for the day?"}])
    assert server.call("note_search", query="what is the xylophone") == {}


def test_dates_are_understood(search, project):
    today = datetime.now(timezone.utc).replace(hour=0, minute=0, second=1)
    month = (today.replace(day=1) - timedelta(days=100)).replace(day=10)
    weekday = today - timedelta(days=4)
    days = {
        "today": today,
        "yesterday": today - timedelta(days=1),
        f"last {weekday:%A}": weekday,
        "6 days ago": today - timedelta(days=6),
        f"in {month:%B}": month,
        "on 2021-03-14": datetime(2021, 3, 14, 12, tzinfo=timezone.utc),
        "on 2 June 2020": datetime(2020, 6, 2, 12, tzinfo=timezone.utc),
        "in 2019": datetime(2019, 8, 1, tzinfo=timezone.utc),
    }
    turns = [{"user": "Change the deploy script"}]
    chats = {when: ClaudeChat(project, turns, at=day.timestamp()).id for when, day in days.items()}
    for question in ("what did we change in the deploy script {}", "what did we do {}?"):
        assert {
            when: search(question.format(when), "id")[0].partition("#")[0] for when in days
        } == chats


def test_a_date_picks_among_notes(server, search, state):
    old, new = (
        add(server, "Deploys use rsync", tier="long"),
        add(server, "Deploys use a tarball", tier="long"),
    )
    query(state / "memory.sqlite3", "UPDATE notes SET at = ? WHERE id = ?", time.time() - DAY, old)
    assert search("deploys yesterday", "id") == [old, new]
    assert search("deploys today", "id") == [new, old]


def test_a_date_is_also_found_as_text(server, search):
    add(server, "The freeze starts on 2031-03-14")
    add(server, "The ferry leaves at nine")
    assert search("2031-03-14") == ["The freeze starts on 2031-03-14"]


def test_an_agents_name_picks_its_words(search, project):
    for form in (ClaudeChat, CodexChat):
        form(
            project, [{"user": "Look at it", "assistant": "I decided to keep the cache in memory."}]
        )
    for agent in ("claude", "codex"):
        assert search(f"what did {agent.title()} decide about the cache?", "by")[0] == agent


@pytest.mark.parametrize("asked", ["why does the Codex hook time out?", "codex hook", "Codex"])
def test_an_agents_name_is_no_filter_when_it_is_the_subject(search, project, asked):
    answer = "The Codex hook times out because it waits for its input to close."
    ClaudeChat(project, [{"user": "Look into it", "assistant": answer}])
    CodexChat(
        project,
        [{"user": "Look into it", "assistant": "The commit hook is slow from time to time."}],
    )
    assert search(asked)[0] == answer


def test_another_agents_answer_is_found_when_the_wrong_one_is_named(search, project):
    answer = "I decided to keep the cache in memory."
    ClaudeChat(project, [{"user": "Look at it", "assistant": answer}])
    CodexChat(project, [{"user": "Paint the kiosk"}])
    assert search("what did Codex decide about the cache?")[0] == answer


@pytest.mark.parametrize("form", FORMS)
def test_commands_their_errors_and_edited_files_are_found(search, project, form):
    actions = [{"run": "alembic upgrade head"}, {"edit": "src/fare_table.py"}]
    actions += [{"run": "make seed", "output": "No revision named walrus", "exit": 1}]
    FORMS[form](project, [{"user": "Update the schema", "actions": actions}])
    assert search("alembic upgrade")[0] == "alembic upgrade head"
    assert search("walrus")[0] == "make seed\n(exit 1)\nNo revision named walrus"
    assert search("fare_table.py", "role")[0] == "edit"
    assert search("who changed the fare table?")[0].endswith("src/fare_table.py")


def test_a_command_is_found_among_much_talk_about_its_subject(search, project):
    talk = [
        {"user": f"Is deploy {number} done?", "assistant": "That deploy is on staging."}
        for number in range(150)
    ]
    command = "flyctl deploy --config staging.toml"
    ClaudeChat(project, [{"user": "Ship it", "actions": [{"run": command}]}, *talk])
    assert search("flyctl deploy staging")[0] == command


@pytest.mark.parametrize("kind", ["note", "chat"])
def test_each_of_several_wordings_finds_its_own_answer(server, search, project, kind):
    answers = ["Sign-in expires after an hour", "The token lifetime is configurable"]
    mixtures = [
        f"The {word} sign for the token is {number}"
        for number, word in enumerate(["red", "blue", "green"])
    ]
    for text in [*answers, *mixtures]:
        add(server, text) if kind == "note" else ClaudeChat(project, [{"user": text}])
    assert sorted(search("sign-in expires | token lifetime")[:2]) == answers


def test_a_short_wording_is_not_drowned_by_a_long_one(search, project):
    ClaudeChat(project, [{"user": "Use the kiosk"}])
    ClaudeChat(project, [{"user": "The harbour ticket machine jams when printing paper receipts"}])
    for number in range(10):
        ClaudeChat(project, [{"user": f"The harbour ticket machine prints receipt {number}"}])
    ClaudeChat(project, [{"user": f"Paint wall {number}"} for number in range(200)])
    assert (
        "Use the kiosk"
        in search("harbour ticket machine that jams printing paper receipts | kiosk")[:3]
    )


def test_a_text_that_several_wordings_find_is_given_once(server, search, project):
    add(server, "The kiosk sells tickets")
    ClaudeChat(project, [{"user": "Open the ticket kiosk"}])
    assert sorted(search("kiosk | tickets || xylophone |")) == [
        "Open the ticket kiosk",
        "The kiosk sells tickets",
    ]


def test_the_model_is_told_that_it_may_give_several_wordings(server):
    description = server.tools()["note_search"]["inputSchema"]["properties"]["query"]["description"]
    assert "several wordings" in description
    assert "|" in description


def test_the_answer_that_ends_a_turn_outranks_a_remark_on_the_way(search, project):
    answer = "The kiosk froze on a stale lock."
    ClaudeChat(project, [{"user": "Look into it", "assistant": answer}])
    remark = {"say": "The kiosk froze on a stale font."}
    ClaudeChat(
        project,
        [{"user": "Look into it", "actions": [remark, {"run": "make"}]}],
        at=time.time() - 600,
    )
    assert search("why the kiosk froze")[0] == answer


def test_a_live_note_outranks_chatter_that_says_the_same(server, search, project):
    text = "The staging database is on port 5433"
    ClaudeChat(
        project,
        [{"user": text, "assistant": f"Understood: {text}, and I will use that from here on."}] * 5,
        at=time.time(),  # an hour ago may be last year
    )
    note = add(server, text)
    for asked in ("staging database port", "which port is the staging database on?", "5433"):
        assert search(asked, "id")[0] == note
        assert search(f"{asked} last year", "id")[0] == note


def test_the_question_that_was_just_asked_comes_after_a_note_with_part_of_its_words(
    connect, project
):
    ClaudeChat(project, [{"user": f"Refunds, part {number}"} for number in range(9)])
    asked = "what did we decide about refunds?"
    caller = connect("claude", ClaudeChat(project, [{"user": asked}], at=time.time() - 5).id)
    note = caller.call("note_add", text="Refunds take five days")["id"]
    assert caller.call("note_search", query=asked)["hits"][0]["id"] == note


def test_but_not_chatter_from_the_time_that_is_asked_about(server, search, project):
    chat = ClaudeChat(project, [{"user": "Deploys use rsync", "at": time.time() - 3 * DAY}])
    note = add(server, "Deploys use a tarball")
    assert search("deploys 3 days ago", "id")[:2] == [f"{chat.id}#1", note]


def test_ended_notes_appear_only_in_history(server, search, state):
    old, retracted, expired = (
        add(server, f"The ferry leaves at {hour}") for hour in ("nine", "ten", "eleven")
    )
    new = add(server, "The ferry leaves at noon", supersedes=old)
    server.call("note_mark", id=retracted, as_="retracted")
    query(state / "memory.sqlite3", "UPDATE notes SET expires = 1 WHERE id = ?", expired)
    assert search("ferry nine ten eleven", "id") == [new]
    assert [version["id"] for version in server.call("read", id=new)["history"]] == [old, new]


@pytest.mark.parametrize("mark", ["useful", "unhelpful"])
def test_a_mark_moves_a_notes_rank(server, search, mark):
    for pier in "ABC":
        add(server, f"The ferry stops at pier {pier}")
    middle = search("ferry", "id")[1]
    server.call("note_mark", id=middle, as_=mark)
    assert search("ferry", "id").index(middle) == (0 if mark == "useful" else 2)


def test_only_all_spans_projects(acm, server, search, project, tmp_path):
    other = make_repo(tmp_path / "other")
    for folder in (project, other):
        acm("note", f"The kiosk of {folder.name}", "--repo", folder)
        acm("record", "test", f"Checked the kiosk of {folder.name}", "Fine", "--repo", folder)
        ClaudeChat(folder, [{"user": f"Open the kiosk of {folder.name}"}])
    hits = acm.json("search", "--all", "kiosk")["hits"]
    assert sorted(hit["project"] for hit in hits) == sorted([str(project), str(other)] * 3)
    assert len(search("kiosk", all=True)) == 3
    assert not any("other" in text for text in search("kiosk"))
    for hit in (hit for hit in hits if hit["project"] == str(other)):
        assert server.error("read", id=hit["id"])["error"] == "not_found"


def test_chats_in_worktrees_and_subfolders_are_the_projects(search, project, tmp_path):
    git(project, "worktree", "add", "--quiet", tmp_path / "side")
    (project / "web").mkdir()
    for folder in (tmp_path / "side", project / "web"):
        CodexChat(folder, [{"user": f"Open the kiosk in {folder.name}"}])
    assert sorted(search("kiosk")) == ["Open the kiosk in side", "Open the kiosk in web"]


def test_read_opens_a_hit_with_its_neighbours(server, search, project):
    CodexChat(project, ({"user": f"ask{turn}", "assistant": f"reply{turn}"} for turn in range(9)))
    (hit,) = search("reply4", "id")
    messages = [
        (one["n"], one["role"], one["text"]) for one in server.call("read", id=hit)["messages"]
    ]
    at = messages.index((10, "assistant", "reply4"))
    assert messages[at - 1 : at + 2 : 2] == [(9, "user", "ask4"), (11, "user", "ask5")]


@pytest.mark.parametrize("indexed", [False, True])
def test_read_pages_through_a_range_and_a_long_message(acm, server, project, indexed):
    texts = [f"turn {turn} " + "旅" * (20_000 if turn == 3 else 700) for turn in range(20)]
    chat = ClaudeChat(project, ({"user": text} for text in texts))
    if indexed:
        acm("index")
    read, following = {}, f"{chat.id}#1-40"
    while following:
        page = server.call("read", id=following)
        assert len(server.text.encode()) <= 16_000
        for message in page["messages"]:
            read[message["n"]] = read.get(message["n"], "") + message["text"]
        following = page.get("next")
    assert list(read.values()) == [text for asked in texts for text in (asked, "Done.")]


@pytest.mark.parametrize("position", ["#3", "#99-100", "#2-1", "#x", "#-1"])
def test_read_refuses_a_position_that_is_not_there(server, project, position):
    chat = ClaudeChat(project, [{"user": "Hello"}])
    assert server.error("read", id=chat.id + position)["error"] in ("not_found", "bad_argument")


def test_hits_cannot_drive_the_terminal(acm, project):
    ClaudeChat(project, [{"user": "kiosk \x1b[2J\x1b]0;title\x07 \x9b31m open"}])
    shown = acm("search", "kiosk")
    assert "kiosk" in shown
    assert not set(shown) & set("\x1b\x07\x9b")


HOSTILE = (
    *(
        "",
        " ",
        '"',
        '""',
        "'",
        "*",
        "^",
        "-",
        "_",
        "--",
        "(",
        ")",
        "{",
        "}",
        ":",
        "+",
        "++",
        "#",
        "%",
        "\\",
        "\0",
        "\n",
    ),
    *(
        "AND",
        "OR",
        "NOT",
        "NEAR(",
        "words:",
        "ferry*",
        "'; DROP TABLE notes; --",
        "%s",
        "{0}",
        "?",
        "a.py",
        "don't",
    ),
    *(
        "\ud83d",
        "😀",
        "İ",
        "ß",
        "ǅ",
        "ﷺ",
        "⑴",
        "½",
        "²",
        "٣",
        "\u0301",
        "\u200d",
        "\u202e",
        "\u3000",
        "连",
        "ๆ",
        "ー",
    ),
    *(
        "2026-13-45",
        "0000-01-01",
        "9999-12-31",
        "31 february",
        "february 29",
        "march 0000",
        "999 months ago",
    ),
    *(
        "٣ days ago",
        "²  may",
        "in may",
        "last",
        "last monday",
        "today",
        "codex",
        "ferry",
        "x" * 300,
        "9" * 300,
    ),
)


def test_no_query_is_syntax(server, search, project, state):
    add(server, "The ferry leaves at nine")
    ClaudeChat(project, [{"user": " ".join(HOSTILE), "assistant": "The ferry is late."}])
    rng = random.Random(4)
    mixed = [
        rng.choice(["", " "]).join(rng.choices(HOSTILE, k=rng.randint(2, 7))) for _ in range(250)
    ]
    any_script = ["".join(chr(rng.randrange(0x3400)) for _ in range(30)) for _ in range(100)]
    for asked in [*HOSTILE, *mixed, *any_script, " ".join(f"w{number}" for number in range(2500))]:
        assert "error" not in server.attempt("note_search", query=asked), asked
    assert search('"ferry" AND NOT (leaves*')[0] == "The ferry leaves at nine"
    assert_sound(state)


def test_a_person_is_told_when_only_the_date_has_found_the_hits(acm):
    acm("note", "The port is 80")
    assert "Nothing has those words" in acm("search", "bananas", "today")
    assert "Nothing has those words" not in acm("search", "port", "today")
