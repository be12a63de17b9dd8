"""What Claude Code and Gemini CLI have saved for themselves, as the other agents get it."""

import json
import os
import time

import pytest

from support.hooks import HookedChat
from support.repos import git, make_repo, snapshot, write
from support.samples import claude_slug
from support.sandbox import throwaway_home
from support.sharing import CONTEXT, remember

ORIGIN = "f6780117-05f4-4bb6-9625-400df0b084c2"
RAIL = f"""\
---
name: rail-pass
description: Rail pass decision
metadata:
  node_type: memory
  type: project
  originSessionId: {ORIGIN}
  modified: 2026-01-05T15:52:22.045Z
---

Buy no rail pass.
"""
CLAUDES = "Rail pass decision: Buy no rail pass."
GEMINIS = "The ryokan in 京都 takes only cash."
BOTH = [("claude", CLAUDES), ("gemini", GEMINIS)]


def claudes_folder(project):
    return throwaway_home() / ".claude/projects" / claude_slug(project) / "memory"


def geminis_folder(project):
    own = throwaway_home() / ".gemini/tmp" / project.name
    write(own / ".project_root", str(project))
    return own / "memory"


@pytest.fixture
def saved(project):
    """Give each of the two agents one memory, and return Claude Code's file."""
    write(geminis_folder(project) / "MEMORY.md", f"- {GEMINIS}\n")
    write(claudes_folder(project) / "MEMORY.md", "- [Rail pass](rail.md) — what we decided\n")
    return write(claudes_folder(project) / "rail.md", RAIL)


@pytest.fixture
def start(acm):
    """start(agent) is what a new chat of that agent is told."""
    acm("setup", "codex", "claude", "gemini")
    return lambda agent: HookedChat(acm, agent).told()


def pairs(memories):
    return sorted((one["by"], one["text"]) for one in memories)


def given(context):
    """Return the author and the text of each memory in a result of `context`."""
    assert "problems" not in context, context["problems"]
    return pairs(context.get("memories", ()))


def found(search):
    return pairs(hit for hit in search.get("hits", ()) if hit["kind"] == "memory")


def all_replies(server):
    """Return, as one text, all that a chat can get of the memories without knowing an id."""
    replies = [
        server.call("context", full=True),
        server.call("note_search", query="rail ryokan"),
        server.call("read", id="memories"),
    ]
    return json.dumps(replies, ensure_ascii=False)


# Where they appear


def test_context_gives_each_once_and_again_when_it_has_changed(connect, project, saved):
    codex = connect("codex")
    assert given(codex.call("context")) == BOTH
    assert given(codex.call("context")) == []
    write(saved, RAIL.replace("no rail pass", "the rail pass"))
    changed = ("claude", "Rail pass decision: Buy the rail pass.")
    assert given(codex.call("context")) == [changed]
    write(geminis_folder(project) / "MEMORY.md", f"- Pack light.\n- {GEMINIS}\n")
    assert given(codex.call("context")) == [("gemini", "Pack light.")]
    assert len(given(codex.call("context", full=True))) == 3
    assert len(given(connect("codex").call("context"))) == 3


def test_the_start_hook_quotes_each_with_its_author(start, saved):
    lines = start("codex").splitlines()
    for author, text in BOTH:
        (line,) = (line for line in lines if f'"{text}"' in line)
        assert author in line


def test_search_finds_one_and_read_names_its_file_and_chat(acm, saved):
    (hit,) = acm.json("search", "rail passes")["hits"]
    assert (hit["kind"], hit["by"], hit["text"]) == ("memory", "claude", CLAUDES)
    whole = acm.json("read", hit["id"])
    assert (whole["by"], whole["text"], whole["at"]) == ("claude", CLAUDES, "2026-01-05T15:52:22Z")
    assert (whole["file"], whole["chat"]) == (str(saved), ORIGIN)
    assert found(acm.json("search", "京都")) == [("gemini", GEMINIS)]
    assert found(acm.json("search", "rail", "--in", "chats")) == []


def test_a_person_sees_them_with_their_authors(acm, saved):
    for command in ("context",), ("search", "rail ryokan"), ("read", "memories"):
        shown = acm(*command)
        assert [part for pair in BOTH for part in pair if part not in shown] == [], shown


def test_a_deleted_memory_is_gone_at_once(acm, connect, saved):
    codex = connect("codex")
    (hit,) = codex.call("note_search", query="rail")["hits"]
    saved.unlink()
    assert CLAUDES not in all_replies(codex)
    assert codex.error("read", id=hit["id"])["error"] == "not_found"


def test_a_long_memory_is_cut_in_context_and_whole_in_read(connect, project):
    text = "Take the slow train. " * 300 + "Get off at Nara."
    write(claudes_folder(project) / "trains.md", text)
    codex = connect("codex")
    (memory,) = codex.call("context")["memories"]
    assert len(memory["text"]) < 1000
    assert codex.call("read", id=memory["id"])["text"] == text
    assert [hit["id"] for hit in codex.call("note_search", query="Nara")["hits"]] == [memory["id"]]


def test_geminis_markdown_is_split_into_facts_under_their_headings(acm, project):
    index = "# Memory\n\n## Hotels\n- No hostels.\n- Ask for a bath,\n  or a pool.\n\nPay early.\n"
    write(geminis_folder(project) / "MEMORY.md", index)
    write(geminis_folder(project) / "trains.md", "Sit on the left.\n")
    write(geminis_folder(project) / ".inbox/private/new.patch", "+Only a proposal\n")
    write(throwaway_home() / ".gemini/GEMINI.md", "The user's own instructions\n")
    assert [text for _, text in given(acm.json("context"))] == [
        "Hotels: Ask for a bath,\n  or a pool.",
        "Hotels: No hostels.",
        "Hotels: Pay early.",
        "Sit on the left.",
    ]


# Who gets them


@pytest.mark.parametrize(
    ("agent", "shell"),
    [
        ("claude", {"CLAUDECODE": "1", "CLAUDE_CODE_SESSION_ID": "one"}),
        ("claude", {"CLAUDECODE": "1", "CODEX_THREAD_ID": "one"}),
        ("gemini", {"GEMINI_CLI": "1"}),
    ],
)
def test_none_goes_back_to_the_agent_that_wrote_it(acm, connect, start, saved, agent, shell):
    (own,) = (one for one in acm.json("context")["memories"] if one["by"] == agent)
    others = [pair for pair in BOTH if pair[0] != agent]
    server = connect(agent)
    for text in all_replies(server), start(agent):
        assert others[0][1] in text
        assert own["text"] not in text
    server.error("read", id=own["id"])
    assert given(acm.using(env=shell).json("context")) == others
    assert found(acm.using(env=shell).json("search", "rail ryokan", "--all")) == others


def test_the_setting_agents_keeps_them_from_any_other(acm, connect, start, saved):
    memory = acm.json("context")["memories"][0]
    acm("config", "agents", "claude,copilot")
    codex = connect("codex")
    told = all_replies(codex) + start("codex")
    assert [text for _, text in BOTH if text in told] == []
    codex.error("read", id=memory["id"])
    assert given(connect("copilot").call("context")) == BOTH
    assert given(acm.json("context")) == BOTH


def test_the_setting_exclude_keeps_them_from_everybody(acm, connect, project, start, saved):
    assert given(acm.json("context")) == BOTH
    acm("config", "exclude", project)
    told = all_replies(connect("codex")) + start("codex") + acm("context")
    assert [text for _, text in BOTH if text in told] == []


def test_an_excluded_subfolder_loses_only_its_own(acm, project, saved):
    (project / "diary").mkdir()
    write(geminis_folder(project / "diary") / "MEMORY.md", "- Dear ibex\n")
    assert given(acm.json("context")) == sorted([*BOTH, ("gemini", "Dear ibex")])
    acm("config", "exclude", project / "diary")
    assert given(acm.json("context")) == BOTH


def test_a_secret_is_redacted_everywhere(acm, connect, project, start):
    token = "ghp_" + "a1B2" * 9
    write(claudes_folder(project) / "a.md", RAIL.replace("decision", f"key {token}"))
    write(claudes_folder(project) / "b.md", f"{'rail ' * 76}{token} and more")  # where it is cut
    write(geminis_folder(project) / "MEMORY.md", f"- The ryokan wants {token}\n")
    codex = connect("codex")
    read = [codex.call("read", id=one["id"]) for one in codex.call("context")["memories"]]
    assert len(read) == 3
    for text in all_replies(codex), start("codex"), str(read):
        assert "The ryokan wants" in text
        assert "a1B2" not in text
    assert found(acm.json("search", token)) == []


def test_they_are_neither_copied_nor_written(acm, connect, project, home, state, start, saved):
    def files():
        folders = saved.parent, home / ".gemini/tmp/trip/memory"
        times = [path.stat().st_mtime_ns for top in folders for path in (top, *top.iterdir())]
        return list(map(snapshot, folders)), times

    before = files()
    acm("share")
    codex = connect("codex")
    assert CLAUDES in all_replies(codex)
    assert CLAUDES in start("codex")
    memory = acm.json("context")["memories"][0]["id"]
    codex.error("note_mark", id=memory, as_="wrong")
    assert "MEMORY.md" in acm.run("forget", memory, "--yes", code=1).stderr
    remember(acm, "Use tabs")
    for command in "index", "tidy", "backup":
        acm(command)
    assert "Use tabs" in (project / CONTEXT).read_text()
    assert list((state / "backups").iterdir())
    kept = snapshot(state) | snapshot(project)
    assert [name for name, data in kept.items() if b"rail pass" in data or b"ryokan" in data] == []
    assert files() == before


# Whose they are


def test_a_subfolder_and_a_worktree_have_the_projects(acm, project, tmp_path, saved):
    (project / "docs").mkdir()
    git(project, "worktree", "add", "--quiet", tmp_path / "side")
    write(geminis_folder(tmp_path / "side") / "MEMORY.md", "- Try the coast.\n")
    expected = sorted([*BOTH, ("gemini", "Try the coast.")])
    for folder in project / "docs", tmp_path / "side", project:
        assert given(acm.using(cwd=folder).json("context")) == expected


def test_another_projects_are_found_only_by_a_search_of_all(acm, project, saved):
    other = make_repo(project.with_name("trip-two"))
    write(claudes_folder(other) / "kiosk.md", "Paint the kiosk red.")
    write(geminis_folder(other) / "MEMORY.md", "- The kiosk opens at nine.")
    theirs = [("claude", "Paint the kiosk red."), ("gemini", "The kiosk opens at nine.")]
    assert given(acm.using(cwd=other).json("context")) == theirs
    assert given(acm.json("context")) == BOTH
    assert found(acm.json("search", "kiosk")) == []
    everywhere = acm.json("search", "kiosk", "--all")
    assert found(everywhere) == theirs
    assert all("trip-two" in hit["project"] for hit in everywhere["hits"])
    acm("config", "exclude", other)
    assert found(acm.json("search", "kiosk rail", "--all")) == [("claude", CLAUDES)]


def test_a_search_of_all_obeys_each_projects_setting_agents(acm, project, saved):
    elsewhere = acm.using(cwd=make_repo(project.with_name("kiosk")))
    acm("config", "agents", "copilot")
    searches = [
        elsewhere.using(env={variable: "one"}).json("search", "rail", "--all")
        for variable in ("COPILOT_AGENT_SESSION_ID", "CODEX_THREAD_ID")
    ]
    assert list(map(found, searches)) == [[("claude", CLAUDES)], []]


def test_a_search_of_all_finds_them_on_first_use(acm, saved):
    assert found(acm.json("search", "rail ryokan", "--all")) == BOTH


def test_a_hit_from_another_project_can_be_read(acm, project, saved):
    acm("context")
    elsewhere = acm.using(cwd=make_repo(project.with_name("kiosk")))
    (hit,) = elsewhere.json("search", "rail", "--all")["hits"]
    assert elsewhere.json("read", hit["id"])["text"] == CLAUDES


def test_claudes_variable_and_setting_move_them(acm, project, home, tmp_path, saved):
    write(tmp_path / "projects" / claude_slug(project) / "memory/a.md", "From the other root")
    moved = acm.using(env={"CLAUDE_CONFIG_DIR": tmp_path})
    assert given(moved.json("context")) == [("claude", "From the other root"), BOTH[1]]
    write(home / "mind/a.md", "From the chosen folder")
    write(home / ".claude/settings.json", '{"autoMemoryDirectory": "~/mind"}')
    assert given(acm.json("context")) == [("claude", "From the chosen folder"), BOTH[1]]


def test_a_repository_cannot_name_the_folder(acm, project, tmp_path, saved):
    write(tmp_path / "diary.md", "Dear ibex")
    write(project / ".claude/settings.json", json.dumps({"autoMemoryDirectory": str(tmp_path)}))
    assert given(acm.json("context")) == BOTH


# Very many


def save_many(project, count):
    """Save memories of which the last is the newest, and also the last by name."""
    for number in range(count):
        text = f"Stop {number} is in 京都. " + "Take the train. " * 8
        path = write(claudes_folder(project) / f"stop-{number:04}.md", text)
        os.utime(path, (time.time() - count + number,) * 2)


def test_very_many_stay_within_the_budgets_and_leave_room_for_notes(acm, connect, project, start):
    save_many(project, 150)
    remember(acm, "Never book a night bus")
    told = start("codex")
    assert len(told.encode()) <= 2000
    assert "Never book a night bus" in told
    assert "Stop 149 " in told
    assert f"{150 - told.count('Stop ')} more" in told
    codex = connect("codex")
    context = codex.call("context")
    assert len(codex.text.encode()) <= 8000
    assert context["memories"][0]["text"].startswith("Stop 149 ")
    assert [note["text"] for note in context["notes"]] == ["Never book a night bus"]
    assert "150" in context["more_memories"]
    pages = [codex.call("read", id="memories")]
    while "next" in pages[-1]:
        assert len(codex.text.encode()) <= 16000
        pages.append(codex.call("read", id=pages[-1]["next"]))
    whole = "".join(page["text"] for page in pages)
    assert [number for number in range(150) if f"Stop {number} " not in whole] == []


def test_many_notes_leave_room_for_a_memory(connect, start, saved):
    codex = connect("codex")
    for number in range(12):
        codex.call("note_add", text=f"Rule {number}: " + "mind the gap, " * 60, tier="long")
    told = start("codex")
    assert len(told.encode()) <= 2000
    assert GEMINIS in told
    assert given(connect("codex").call("context")) == BOTH


def test_a_long_memory_in_japanese_does_not_keep_all_out_of_the_start_text(acm, project, start):
    write(claudes_folder(project) / "kyoto.md", "京都では電車に乗ること。" * 40)
    for number in range(8):
        remember(acm, f"Rule {number}: " + "mind the gap, " * 30)
    assert "京都では電車に乗ること。" in start("codex")


def test_the_newest_of_hundreds_is_not_lost(acm, project):
    save_many(project, 600)
    assert acm.json("context")["memories"][0]["text"].startswith("Stop 599 ")


# Files as people save them


@pytest.mark.parametrize(
    ("content", "text"),
    [
        pytest.param(RAIL.encode("utf-8-sig"), CLAUDES, id="BOM"),
        pytest.param(RAIL.replace("\n", "\r\n"), CLAUDES, id="CRLF"),
        pytest.param(RAIL.replace("\n", " \n"), CLAUDES, id="trailing spaces"),
        pytest.param(
            RAIL.replace("Rail pass decision", '"Rail pass decision"'), CLAUDES, id="quoted"
        ),
        pytest.param("Buy no rail pass.", "Buy no rail pass.", id="no front matter"),
        pytest.param(RAIL.partition("\n\n")[0], "Rail pass decision", id="no body"),
        pytest.param("Go\n\n---\n\nby: train\n---\n", "Go\n\n---\n\nby: train\n---", id="rules"),
        pytest.param("Zürich by train".encode("cp1252"), "Z\ufffdrich by train", id="not UTF-8"),
    ],
)
def test_a_file_is_read_however_it_was_saved(acm, project, content, text):
    write(claudes_folder(project) / "rail.md", content)
    assert given(acm.json("context")) == [("claude", text)]


def test_an_index_from_windows_is_split_too(acm, project):
    index = "# Memory\r\n\r\n- No hostels.\r\n\r\nPay early.\r\n"
    write(geminis_folder(project) / "MEMORY.md", index.encode("utf-8-sig"))
    assert given(acm.json("context")) == [("gemini", "No hostels."), ("gemini", "Pay early.")]


def test_what_is_no_memory_is_passed_over(acm, saved):
    folder = saved.parent
    write(folder / "empty.md", "")
    write(folder / "blank.md", "\ufeff \r\n")
    write(folder / "folder.md/inner.txt", "In a folder")
    write(folder / "rail.md~", "An editor's copy")
    os.mkfifo(folder / "pipe.md")
    (folder / "dangling.md").symlink_to("nowhere")
    assert given(acm.using(timeout=20).json("context")) == BOTH


def test_the_file_that_macos_puts_beside_a_copy_is_no_memory(acm, saved):
    write(saved.with_name("._rail.md"), b"\0\5\x16\7\0\2\0\0Mac OS X        \0\2\0\0\0\t")
    assert given(acm.json("context")) == BOTH


def test_a_link_that_loops_does_not_hide_the_others(acm, saved):
    saved.with_name("loop.md").symlink_to("loop.md")
    assert pairs(acm.json("context")["memories"]) == BOTH


def test_a_date_that_is_none_gives_way_to_the_files(acm, saved):
    write(saved, RAIL.replace("2026-01-05T15:52:22.045Z", "last Tuesday"))
    os.utime(saved, (1767225600, 1767225600))
    assert acm.json("search", "rail")["hits"][0]["at"] == "2026-01-01T00:00:00Z"
