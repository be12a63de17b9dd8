"""Notes: their lives, corrections, marks, scopes and sources, and finding them again."""

import random
import re

import pytest

from support.chats import CodexChat
from support.repos import git, make_repo
from support.store import sql

DAY = 86400
AWKWARD = [
    *("null", "true", "0", "007", "1e3", "[]", '{"a": 1}', "-", "None"),
    *('"quoted"', "it's", "'); DROP TABLE notes; --", "100% %s {0} $HOME `id`", "back\\slash\\n"),
    *("  padded\t", "\nfirst\r\nsecond\n", "a\0b", "a\u2028b\x85c", "\ufeffmarked", "\x1b[31mred"),
    *("只有中文的笔记", "🚄", "👩‍👩‍👧‍👦", "e\u0301 é ﬁ", "مرحبا", "<!-- ctx: x -->\n# Heading"),
    "commit 802e96511d15fd2df7d8b1afad5760e8a969e216 of 123e4567-e89b-12d3-a456-426614174000",
]


@pytest.fixture
def codex(connect):
    return connect("codex")


def add(client, text, **arguments):
    return client.call("note_add", text=text, **arguments)["id"]


def live(client, **arguments):
    return [note["id"] for note in client.call("context", full=True, **arguments).get("notes", ())]


def found(client, query, **arguments):
    return [
        hit["id"] for hit in client.call("note_search", query=query, **arguments).get("hits", ())
    ]


def age(state, days):
    sql(state, "UPDATE notes SET at = at - ?, expires = expires - ?", days * DAY, days * DAY)


def test_a_note_saved_in_one_agent_reaches_the_others(codex, connect, acm):
    note = add(codex, "Deploys go through staging")
    assert re.fullmatch(r"n_\w{8,}", note)
    assert live(connect("claude")) == [note]
    (hit,) = connect("opencode").call("note_search", query="staging")["hits"]
    assert (
        hit.items()
        >= {"id": note, "kind": "note", "by": "codex", "text": "Deploys go through staging"}.items()
    )
    assert acm.json("read", note)["at"] == hit["at"]


# How long a note lives


def test_a_short_note_lives_seven_days_and_a_long_one_until_replaced(codex, state):
    short, long = (
        add(codex, "The staging server is down"),
        add(codex, "Staging comes first", tier="long"),
    )
    age(state, 6.99)
    assert set(live(codex)) == {short, long}
    age(state, 0.02)
    assert live(codex) == found(codex, "staging") == [long]
    assert "server is down" not in str(codex.call("context", full=True))
    assert (
        codex.call("read", id=short).items()
        >= {"text": "The staging server is down", "state": "expired"}.items()
    )
    age(state, 3000)
    assert live(codex) == [long]


def test_confirming_a_short_note_gives_it_another_week(codex, state):
    note = add(codex, "The staging server is down")
    age(state, 6)
    codex.call("note_mark", id=note, as_="confirmed")
    age(state, 6)
    assert live(codex) == [note]


# Corrections


def test_note_add_returns_the_notes_that_it_may_contradict(codex):
    old = add(codex, "The API server listens on port 8080")
    add(codex, "Hotels are booked through the agency")
    assert "check" not in codex.call("note_add", text="Indent Makefiles with tabs")
    added = codex.call("note_add", text="The API server now listens on port 9090")
    assert [(one["id"], one["text"]) for one in added["check"]] == [
        (old, "The API server listens on port 8080")
    ]
    assert old in live(codex)
    last = codex.call(
        "note_add", text="The API server listens on port 7070", supersedes=f"{old},{added['id']}"
    )
    assert "check" not in last


def test_a_correction_ends_the_old_note_and_keeps_its_history(codex, connect):
    claude = connect("claude")
    first = add(codex, "The port is 80")
    second = add(claude, "The port is 81", supersedes=first)
    third = add(codex, "The port is 82", supersedes=second)
    assert live(codex) == found(codex, "port") == [third]
    for note in (first, second, third):
        assert [
            (one["id"], one["text"], one["by"]) for one in claude.call("read", id=note)["history"]
        ] == [
            (first, "The port is 80", "codex"),
            (second, "The port is 81", "claude"),
            (third, "The port is 82", "codex"),
        ]
    assert (
        claude.call("read", id=first).items()
        >= {"text": "The port is 80", "replaced_by": second}.items()
    )


def test_one_note_can_merge_several(codex):
    olds = [add(codex, f"Rule {number}") for number in range(3)]
    merged = add(codex, "All three rules", supersedes=f"{olds[0]}, {olds[1]},{olds[2]},{olds[0]},")
    assert live(codex) == [merged]
    assert [one["id"] for one in codex.call("read", id=merged)["history"]] == [*olds, merged]


def test_a_correction_keeps_the_tier_scope_and_section(codex):
    old = add(codex, "The port is 80", tier="long", scope="private", section="Servers")
    new = codex.call("read", id=add(codex, "The port is 81", supersedes=old))
    assert (new["tier"], new["scope"], new["section"]) == ("long", "private", "Servers")


def test_a_merge_that_cannot_end_every_note_ends_none(codex, connect):
    kept, replaced = add(codex, "Use tabs"), add(codex, "The port is 80")
    winner = add(connect("claude"), "The port is 81", supersedes=replaced)
    assert (
        winner in codex.error("note_add", text="Both", supersedes=f"{kept},{replaced}")["message"]
    )
    assert "n_0" in codex.error("note_add", text="Both", supersedes=f"{kept},n_0")["message"]
    assert set(live(codex)) == {kept, winner}


@pytest.mark.parametrize("agent", ["codex", "claude", None])
def test_an_identical_retry_adds_nothing_even_through_a_new_server(connect, agent):
    first = connect(agent)
    again = connect(agent, first.chat)
    note = add(first, "The port is 80")
    assert add(first, "The port is 80") == add(again, "The port is 80") == note
    correction = add(first, "The port is 81", supersedes=note)
    assert add(again, "The port is 81", supersedes=note) == correction
    assert live(first) == [correction]
    assert [entry["kind"] for entry in first.call("context", full=True)["timeline"]].count(
        "note"
    ) == 2


def test_a_person_is_told_that_they_have_saved_it_before(acm):
    (note_id,) = re.findall(r"^Saved (n_\w+)", acm("note", "Amounts are cents"))
    assert acm("note", "Amounts are cents").startswith(f"You had already saved that as {note_id}")


@pytest.mark.parametrize("scope", ["project", "private"])
def test_a_short_note_that_is_saved_again_as_long_is_there_once(acm, scope):
    short = acm.json("note", "Use tabs", "--scope", scope)["id"]
    assert f"in place of {short}" in acm("note", "Use tabs", "--tier", "long")
    (note,) = acm.json("notes")["notes"]
    assert note.get("tier", "long") == "long"
    assert note.get("scope", "project") == scope


def test_a_note_that_is_saved_again_as_private_is_no_longer_for_the_team(acm):
    first = acm.json("note", "Ask about pay", "--tier", "long")["id"]
    assert f"in place of {first}" in acm("note", "Ask about pay", "--scope", "private")
    acm("tidy")
    assert acm.json("share")["written"] == 0


def test_the_same_words_can_be_said_again_once_they_have_ended(codex, state):
    first = add(codex, "The port is 80")
    back = add(codex, "The port is 80", supersedes=add(codex, "The port is 81", supersedes=first))
    assert back != first and live(codex) == [back]
    age(state, 8)
    assert [add(codex, "The port is 80")] == live(codex) != [back]


def test_a_short_note_can_be_made_long(codex):
    short = add(codex, "Use tabs")
    long = add(codex, "Use tabs", tier="long", supersedes=short)
    assert live(codex) == [long] and codex.call("read", id=long)["tier"] == "long"


# Marks


def test_a_retracted_note_is_ended_but_not_lost(codex):
    note = add(codex, "The moon is cheese")
    for _ in range(2):
        assert codex.call("note_mark", id=note, as_="retracted", reason="It is rock") == {
            "id": note
        }
    assert live(codex) == found(codex, "moon") == []
    assert "cheese" not in str(codex.call("context", full=True))
    assert (
        codex.call("read", id=note).items()
        >= {"text": "The moon is cheese", "reason": "It is rock"}.items()
    )
    assert "retracted" in codex.error("note_mark", id=note, as_="confirmed")["message"]
    assert "retracted" in codex.error("note_add", text="Or chalk", supersedes=note)["message"]


def test_useful_and_unhelpful_move_a_notes_rank(codex):
    oldest, middle, newest = (add(codex, f"Cache rule {name}") for name in ("red", "blue", "green"))
    assert live(codex) == [newest, middle, oldest]
    codex.call("note_mark", id=oldest, as_="useful")
    codex.call("note_mark", id=newest, as_="unhelpful")
    assert live(codex) == found(codex, "cache rule") == [oldest, middle, newest]


# Where a note belongs


def test_a_project_is_a_repository_however_it_is_reached(codex, project, tmp_path):
    git(project, "worktree", "add", tmp_path / "side")
    (project / "web").mkdir()
    (tmp_path / "link").symlink_to(project)
    note = add(codex, "Use tabs")
    for path in (
        tmp_path / "side",
        project / "web",
        tmp_path / "link",
        tmp_path / "link/web",
        f"{project}/",
        "web",
    ):
        assert live(codex, repo_path=path) == [note], path


@pytest.mark.parametrize("in_git", [True, False])
def test_only_global_notes_reach_another_project(codex, tmp_path, in_git):
    there = {"repo_path": make_repo(tmp_path / "trip") if in_git else tmp_path}
    ids = {
        scope: add(codex, f"A {scope} rule", scope=scope)
        for scope in ("project", "private", "global")
    }
    assert set(live(codex)) == set(ids.values())
    assert live(codex, **there) == found(codex, "rule", **there) == [ids["global"]]
    assert codex.error("read", id=ids["project"], **there)["error"] == "not_found"
    assert (
        codex.error("note_mark", id=ids["project"], as_="retracted", **there)["error"]
        == "not_found"
    )
    assert (
        codex.error("note_add", text="No", supersedes=ids["private"], **there)["error"]
        == "not_found"
    )


def test_a_note_remembers_the_chat_and_place_that_it_was_written_from(connect, project, tmp_path):
    side = tmp_path / "side"
    git(project, "worktree", "add", "-b", "feature/hotels", side)
    (side / "web").mkdir()
    chat = CodexChat(side / "web", [{"user": "Never book on Mondays", "assistant": "Noted."}])
    note = connect("claude").call(
        "read", id=add(connect("codex", chat.id, cwd=side / "web"), "No Mondays")
    )
    place = {
        "by": "codex",
        "chat": chat.id,
        "worktree": str(side),
        "branch": "feature/hotels",
        "folder": "web",
    }
    assert note.items() >= place.items()
    assert {"id": f"{chat.id}#1", "role": "user", "text": "Never book on Mondays"} in note[
        "sources"
    ]


def test_a_cited_message_outlives_its_chat(codex, project):
    chat = CodexChat(project, [{"user": "Which day?", "assistant": "Friday is cheapest."}])
    assert codex.error("note_add", text="Friday", sources=[f"{chat.id}#9"])["error"] == "not_found"
    assert "CHAT#N" in codex.error("note_add", text="Friday", sources=["somewhere"])["message"]
    note = add(codex, "Fly on Friday", sources=[f"{chat.id}#2"])
    chat.path.unlink()
    sources = codex.call("read", id=note)["sources"]
    assert sources == [{"id": f"{chat.id}#2", "role": "assistant", "text": "Friday is cheapest."}]
    assert live(codex) == [note]


# Text


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_any_text_round_trips(connect, locale):
    client = connect(env={"LC_ALL": locale, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert [client.call("read", id=add(client, text))["text"] for text in AWKWARD] == AWKWARD
    assert sorted(note["text"] for note in client.call("context")["notes"]) == sorted(AWKWARD)


@pytest.mark.parametrize("letters", ["a", "旅🚄", '"\x01'], ids=["ascii", "wide", "escaped"])
def test_the_longest_note_is_read_whole_page_by_page(codex, letters):
    text = (letters * 16000)[:16000]
    following, pages = add(codex, text), []
    while following:
        page = codex.call("read", id=following)
        assert len(codex.text.encode()) <= 16000
        following, pages = page.get("next"), [*pages, page["text"]]
    assert "".join(pages) == text


def test_a_plain_question_finds_its_note(codex):
    cases = [
        ("We chose PostgreSQL for the bookings database", "Which database did we choose?"),
        ("Deployments are run from the release branch", "how do I run a deployment"),
        ("parseItinerary() chokes on empty legs", "what's wrong with parse_itinerary?"),
        ("Set MAX_RETRY_COUNT before importing", "retry count"),
        ("The solver is written in C++", "What is in C++?"),
        ("The billing client is written in C#", "what uses C#"),
        ("数据库连接池的大小是二十", "连接池有多大？"),
        ("ホテルの予約は金曜日まで", "予約はいつまで？"),
        ("Le café ferme à midi", "cafe"),
        ("Сервер перезапускается ночью", "СЕРВЕР"),
        ("See src/legs/timetable.py for trains", "timetable.py"),
    ]
    notes = [add(codex, text) for text, _ in cases]
    assert [found(codex, query, in_="notes")[:1] for _, query in cases] == [
        [note] for note in notes
    ]


def test_no_query_raises_an_error(codex, project):
    CodexChat(project, [{"user": "Use tabs"}])
    note, dice = add(codex, "Use tabs"), random.Random(1)
    pieces = [
        *"\"'*^:()-+{},.\\%_#",
        "AND",
        "OR",
        "NOT",
        "NEAR(",
        "words:",
        "tabs",
        "\ud83d",
        "\u0301",
        "²",
        "٣",
        "ー",
    ]
    pieces += [
        "2026-13-45",
        "0000-00-00",
        "9999-12-31",
        "31 February",
        "last",
        "99999999999 days ago",
        "codex",
        "in",
    ]
    mixed = (dice.choice(["", " "]).join(dice.choices(pieces + AWKWARD, k=4)) for _ in range(200))
    for query in [
        "",
        " ",
        *AWKWARD,
        *pieces,
        *mixed,
        " ".join(f"w{number}" for number in range(2500)),
    ]:
        assert found(codex, query, in_="notes") in ([], [note]), query
        assert "problems" not in codex.call("note_search", query=query), query
    assert found(codex, 'tabs" OR NOT (', in_="notes") == [note]


def test_a_global_note_can_be_added_from_the_home_folder(acm, codex, home):
    note = acm.using(cwd=home).json("note", "I prefer tabs", "--scope", "global")["id"]
    assert live(codex) == [note]


def test_supersedes_may_be_a_list_and_sources_a_string(codex, project):
    chat = CodexChat(project, [{"user": "Which day?", "assistant": "Friday is cheapest."}])
    olds = [add(codex, "Fly on Monday"), add(codex, "Fly on Tuesday")]
    note = add(codex, "Fly on Friday", supersedes=olds, sources=f"{chat.id}#2")
    assert live(codex) == [note]
    assert [source["text"] for source in codex.call("read", id=note)["sources"]] == [
        "Friday is cheapest."
    ]
