"""`acm import` of Markdown memories with front matter: Agent Memory's, and Claude Code's."""

import re

import pytest

from support.repos import snapshot, write
from support.sharing import CONTEXT, notes, other_project, texts

TOKEN = "ghp_" + "a1B2" * 9
FACTS = ["Fares are whole crowns", "The ferry leaves from quay 9: Moved in spring."]


def memory(body="", **fields):
    return "\n".join(
        ["---", *(f"{key}: {value}" for key, value in fields.items()), "---", "", body]
    )


def fact(name, abstract, body="", **fields):
    """Return a file as Agent Memory writes it."""
    usual = {"type": "decision", "status": "active", "created": "2026-09-02", "author": "codex"}
    nothing = {"invalid_at": "null", "superseded_by": "null", "links": "[]"}
    return memory(body, name=name, abstract=abstract, **usual | nothing | fields)


@pytest.fixture
def store(tmp_path):
    ended = {"status": "invalid", "invalid_at": '"2026-09-05T10:00:00Z"'}
    files = {
        "decision/trip/new.md": fact("new", FACTS[1].partition(":")[0], "Moved in spring."),
        "decision/trip/old.md": fact(
            "old", "Quay 4", superseded_by="new", author="claude-code", **ended
        ),
        "decision/trip/gone.md": fact("gone", "Dogs ride free", **ended),
        "fact/crowns.md": fact("crowns", FACTS[0]),
        "MEMORY.md": "# Memory\n\nOne line for each.\n\n- [new](decision/trip/new.md)\n",
        "archive/provenance/new.md": fact("evidence", "Somebody said so"),
        ".index/cache.md": fact("cache", "A cache"),
    }
    for name, content in files.items():
        write(tmp_path / "store" / name, content)
    return tmp_path / "store"


def test_each_fact_comes_with_its_author_and_what_replaced_it(acm, store):
    before = snapshot(store)
    assert acm("import", store).splitlines() == [
        "Imported 4 notes.",
        "That is kept private. To share it, run this again with `--scope project`.",
    ]
    assert (texts(acm), snapshot(store)) == (FACTS, before)
    found = {note["text"]: note for note in notes(acm, "--history").values()}
    old = found["Quay 4"]
    assert (old["by"], old["at"][:10], old["until"]) == (
        "claude",
        "2026-09-02",
        "2026-09-05T10:00:00Z",
    )
    assert old["replaced_by"] == found[FACTS[1]]["id"]
    assert found["Dogs ride free"]["state"] == "retracted"
    assert (found[FACTS[0]]["by"], found[FACTS[0]]["section"]) == ("codex", "decision")
    assert acm.json("search", "crowns")["hits"][0]["text"] == FACTS[0]


def test_files_one_by_one_give_the_same_and_a_second_run_adds_nothing(acm, store):
    for path in sorted([*store.glob("decision/*/*.md"), *store.glob("fact/*.md")], reverse=True):
        acm("import", path)
    assert texts(acm) == FACTS
    assert acm("import", store) == "Nothing was new.\n"
    assert texts(acm) == FACTS


def test_a_file_that_has_changed_corrects_its_note(acm, store):
    acm("import", store)
    for text in ("Fares are whole euros", FACTS[0]):
        write(store / "fact/crowns.md", fact("crowns", text))
        acm("import", store)
        assert texts(acm) == [text, FACTS[1]]


def test_what_was_forgotten_or_retracted_here_stays_so(acm, store):
    acm("import", store)
    one, other = notes(acm)
    acm("forget", one, "--yes")
    acm("mark", other, "retracted")
    acm("import", store)
    assert texts(acm) == []


@pytest.mark.parametrize(
    ("flags", "is_shared", "elsewhere"),
    [([], False, []), (["--scope", "project"], True, []), (["--scope", "global"], False, FACTS)],
)
def test_memories_stay_out_of_git_unless_asked(acm, project, store, flags, is_shared, elsewhere):
    acm("share")
    acm("import", store, *flags)
    assert ("crowns" in (project / CONTEXT).read_text()) == is_shared
    assert texts(other_project(acm)) == elsewhere


@pytest.mark.parametrize("scope", ["project", "global"])
def test_a_later_run_with_a_scope_ends_their_privacy_and_leaves_one_of_each(
    acm, project, store, scope
):
    acm("share")
    acm("import", store)
    assert "No longer private: 2 notes." in acm("import", store, "--scope", scope)
    assert acm("import", store, "--scope", scope) == "Nothing was new.\n"
    assert texts(acm) == FACTS
    assert "private" not in acm("notes")
    assert ("crowns" in (project / CONTEXT).read_text()) == (scope == "project")


@pytest.mark.parametrize(
    ("fields", "author"),
    [({}, "unknown"), ({"type": "feedback"}, "claude"), ({"originSessionId": "f678"}, "claude")],
)
def test_a_memory_is_claude_codes_only_if_something_shows_that(acm, tmp_path, fields, author):
    acm("import", write(tmp_path / "rail.md", memory(name="rail", description="Rail", **fields)))
    assert [note["by"] for note in notes(acm).values()] == [author]


@pytest.mark.parametrize(
    "written",
    [
        r'"Say \"hi\": always"',
        "'Say \"hi\": always'",
        '>-\n  Say "hi":\n  always',
        'Say "hi":\n  always',
    ],
)
@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("t: ", "t:\xa0"),
    ],
)
def test_front_matter_as_people_and_editors_write_it(acm, tmp_path, written, saved):
    acm("import", write(tmp_path / "a.md", saved(fact("a", written)).encode()))
    assert [(note["text"], note["by"]) for note in notes(acm).values()] == [
        ('Say "hi": always', "codex")
    ]


def test_claude_codes_folder_imports_and_is_then_not_told_twice(acm, project, home):
    folder = home / ".claude/projects" / re.sub(r"\W|_", "-", str(project)) / "memory"
    details = "\n  type: project\n  originSessionId: f678\n  modified: 2026-12-25T15:52:22.045Z"
    write(
        folder / "rail.md",
        memory(f"Use {TOKEN}", name="rail", description="Rail", metadata=details),
    )
    write(folder / "plain.md", "The hotel has no lift.")
    write(folder / "MEMORY.md", "- [Rail](rail.md) — a hint\n- Pack light\n")
    assert "beside a MEMORY.md: plain.md." in acm("import", folder)
    assert texts(acm) == ["Pack light", "Rail: Use [redacted]", "The hotel has no lift."]
    assert {note["by"] for note in notes(acm).values()} == {"claude"}
    assert acm.json("read", acm.json("search", "rail")["hits"][0]["id"])["chat"] == "f678"
    assert [memory["text"] for memory in acm.json("context").get("memories", [])] == []


def test_what_is_left_out_is_named(acm, store):
    write(store / "fact/latin.md", fact("latin", "Café").encode("latin-1"))
    write(store / "fact/long.md", fact("long", "Long", "word " * 4000))
    write(store / "README.md", "# My memories")
    problems = " ".join(acm.json("import", store)["problems"])
    for part in ("latin.md is not read: it is not UTF-8", "16,000", "no memories: README.md"):
        assert part in problems
    assert texts(acm) == FACTS


def test_front_matter_that_lacks_a_field_is_told_what_it_needs(acm, tmp_path):
    write(tmp_path / "ferry.md", "---\nname: ferry\n---\nIt leaves at nine.\n")
    assert "a name and a description" in acm.run("import", tmp_path, code=1).stderr


def test_a_folder_without_memories_is_refused(acm, project):
    assert "no Markdown memory" in acm.run("import", project, code=1).stderr
    backup = acm.json("backup")["path"]
    assert "--scope" in acm.run("import", backup, "--scope", "global", code=2).stderr
    assert texts(acm) == []


@pytest.mark.parametrize(("name", "is_shared"), [("mine.md", False), ("CONTEXT.md", True)])
def test_plain_markdown_stays_out_of_git_unless_it_is_a_context_file_or_asked(
    acm, project, tmp_path, name, is_shared
):
    acm("share")
    file = write(tmp_path / name, "My review is on Friday.\n")
    assert ("kept private" in acm("import", file)) != is_shared
    assert ("Friday" in (project / CONTEXT).read_text()) == is_shared
    acm("import", file, "--scope", "project")
    assert texts(acm) == ["My review is on Friday."]
    assert ("repository" in acm("notes")) == is_shared
    assert "Friday" in (project / CONTEXT).read_text()
