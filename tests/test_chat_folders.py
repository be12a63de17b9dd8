"""Whose chat it is, when it has moved, began above the repository, or was had on another system."""

from pathlib import PurePosixPath

import pytest

from support import samples
from support.reading import database, hits, listing, move
from support.repos import make_repo, write
from support.scenes import ASKED, scene

AGENTS = ["claude", "codex", "codex-legacy", "copilot", "cursor", "gemini", "opencode"]
FOREIGN = ["D:\\Clients\\trip", "C:/Users/dev/trip", "\\\\server\\share\\trip"]


@pytest.fixture
def shed(tmp_path):
    """Another project."""
    return make_repo(tmp_path / "shed")


def refile(chat, folder, home):
    """Put a Claude chat's file where Claude keeps the chats of another folder."""
    path = chat.chat.path
    chat.chat.path = move(path, home / ".claude/projects" / samples.claude_slug(folder) / path.name)


def cd_in_claude(chat, folder, home):
    refile(chat, folder, home)
    chat.chat.folder = folder
    chat.add({"type": "relocated", "sessionId": chat.id, "relocatedCwd": str(folder)})


def cwd_in_copilot(chat, folder, home):
    chat.add("session.context_changed", cwd=str(folder), gitRoot=str(folder), branch="main")
    write(
        home / f".copilot/session-state/{chat.id}/workspace.yaml", f"id: {chat.id}\ncwd: {folder}\n"
    )


def resume_in_codex(chat, folder, home):
    chat.chat.folder = folder
    chat.add(chat.chat.record("turn_context", {"cwd": str(folder)}))


def resume_in_codex_with_an_index(chat, folder, home):
    resume_in_codex(chat, folder, home)
    with database(home / ".codex/state_5.sqlite") as db:
        samples.index_threads(
            db, [{"id": chat.id, "rollout_path": str(chat.chat.path), "cwd": str(folder)}]
        )


MOVES = pytest.mark.parametrize(
    ("agent", "go"),
    [
        ("claude", cd_in_claude),
        ("copilot", cwd_in_copilot),
        ("codex", resume_in_codex),
        ("codex", resume_in_codex_with_an_index),
        ("codex-legacy", resume_in_codex),
    ],
)


# A chat that moved


@MOVES
def test_a_chat_that_moved_belongs_where_it_went(acm, project, shed, home, agent, go):
    chat = scene(agent, shed)
    chat.say("Wrong folder.")
    go(chat, project, home)
    chat.ask("Go on here.")
    assert listing(acm.using(cwd=shed)) == {}
    assert listing(acm)[chat.id]["folder"] == str(project)
    assert acm.json("resume")["chat"] == chat.id
    assert hits(acm, "arrange") == [ASKED]


@MOVES
def test_a_chat_that_moved_after_it_was_archived_leaves_its_first_project(
    acm, project, shed, home, agent, go
):
    chat, in_shed = scene(agent, shed), acm.using(cwd=shed)
    assert hits(in_shed, "arrange") == [ASKED]
    go(chat, project, home)
    chat.ask("Go on here.")
    assert hits(acm, "arrange") == [ASKED]
    assert listing(in_shed) == {}
    assert hits(in_shed, "arrange") == []


@MOVES
def test_the_first_project_does_not_offer_its_old_copy_of_a_chat_that_moved(
    acm, project, shed, home, agent, go
):
    chat, in_shed = scene(agent, shed), acm.using(cwd=shed)
    in_shed("index")
    go(chat, project, home)
    chat.ask("Go on here.")
    assert listing(in_shed) == {}


@MOVES
def test_edits_made_before_a_move_stay_in_the_folder_that_has_them(
    acm, project, shed, home, agent, go
):
    chat = scene(agent, shed)
    chat.edit("door.md")
    go(chat, project, home)
    chat.edit(project / "trip.md")
    assert acm.json("resume", chat.id)["files"] == [f"{shed}/door.md", "trip.md"]


@MOVES
def test_a_chat_that_went_on_in_a_renamed_folder_has_its_edits_there(
    acm, tmp_path, shed, home, agent, go
):
    chat = scene(agent, shed)
    chat.edit("door.md")
    barn = shed.rename(tmp_path / "barn")
    go(chat, barn, home)
    assert acm.using(cwd=barn).json("resume")["files"] == ["door.md"]


def test_claude_chats_that_were_refiled_by_hand_follow_a_renamed_folder(acm, tmp_path, shed, home):
    chat = scene("claude", shed)
    chat.edit("door.md")
    barn = shed.rename(tmp_path / "barn")
    refile(chat, barn, home)
    assert listing(acm.using(cwd=barn))[chat.id]["folder"] == str(barn)
    assert acm.using(cwd=barn).json("resume")["files"] == ["door.md"]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_project_that_acm_knew_keeps_its_chats_when_it_is_renamed(acm, tmp_path, shed, agent):
    acm.using(cwd=shed)("note", "The door sticks.")
    chat = scene(agent, shed)
    chat.edit("door.md")
    handoff = acm.using(cwd=shed.rename(tmp_path / "barn")).json("resume")
    assert (handoff["chat"], handoff["files"]) == (chat.id, ["door.md"])


def test_a_codex_chat_whose_last_folder_is_gone_belongs_where_it_began(
    acm, project, tmp_path, home
):
    chat = scene("codex", project)
    resume_in_codex(chat, tmp_path / "removed", home)
    assert list(listing(acm)) == [chat.id]


# A chat that began above the repository


@pytest.mark.parametrize("agent", AGENTS)
def test_a_chat_from_the_folder_above_that_edited_the_project_is_its_chat(acm, project, agent):
    chat = scene(agent, project.parent)
    chat.edit("trip/ferry.md")
    assert listing(acm)[chat.id]["folder"] == str(project.parent)
    assert acm.json("resume")["files"] == ["ferry.md"]
    assert hits(acm, "arrange") == [ASKED]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_chat_from_the_folder_above_that_edited_only_its_neighbours_is_not(acm, project, agent):
    chat = scene(agent, project.parent, ask=f"Arrange it like {project}/README.md.")
    chat.edit("trip-old/ferry.md")
    chat.edit("other/trip/ferry.md")
    assert listing(acm) == {}
    assert hits(acm, "arrange") == []
    assert "no chat" in acm.run("resume", chat.id, code=1).stderr


@pytest.mark.parametrize("agent", ["claude", "codex", "copilot", "gemini", "opencode"])
def test_a_chat_from_the_folder_above_whose_edit_was_refused_is_not(acm, project, agent):
    scene(agent, project.parent).refuse_edit("trip/ferry.md")
    assert listing(acm) == {}


@pytest.mark.parametrize("agent", AGENTS)
def test_a_sub_agents_edit_is_enough_to_make_it_the_projects_chat(acm, project, agent):
    chat = scene(agent, project.parent)
    chat.send_off("Reword the ferry page.").edit("trip/ferry.md")
    assert list(listing(acm)) == [chat.id]


def test_a_running_server_sees_when_a_chat_from_above_first_edits_the_project(connect, project):
    chat = scene("claude", project.parent)
    client = connect("codex")
    assert "chats" not in client.call("chats")
    chat.edit("trip/ferry.md")
    assert [one["chat"] for one in client.call("chats")["chats"]] == [chat.id]


def test_a_chat_from_further_above_belongs_to_each_project_that_it_edited(acm, project, shed):
    chat = scene("claude", project.parent)
    chat.edit(project / "ferry.md")
    chat.edit(shed / "door.md")
    assert hits(acm, "arrange") == [ASKED]
    assert hits(acm.using(cwd=shed), "arrange") == [ASKED]
    chat.chat.path.unlink()
    assert list(listing(acm)) == [chat.id]
    assert list(listing(acm.using(cwd=shed))) == [chat.id]


def test_an_archived_chat_from_above_is_not_given_to_a_project_that_it_never_edited(
    acm, project, shed
):
    chat = scene("claude", project.parent)
    chat.edit(project / "ferry.md")
    assert hits(acm, "arrange") == [ASKED]
    chat.chat.path.unlink()
    assert listing(acm.using(cwd=shed)) == {}


def test_a_chat_from_a_folder_beside_the_project_is_not_its_chat_whatever_it_edited(
    acm, project, shed
):
    scene("codex", shed).edit(project / "ferry.md")
    assert listing(acm) == {}


# A chat from another system


@pytest.mark.parametrize("folder", FOREIGN)
def test_a_chat_whose_folder_is_a_path_of_another_system_is_no_projects(acm, folder):
    for agent in AGENTS:
        scene(agent, PurePosixPath(folder)).edit("ferry.md")
    assert listing(acm) == {}
    assert hits(acm, "arrange") == []
    assert "no chat to continue" in acm.run("resume", code=1).stderr


def test_indexing_every_project_does_not_file_such_a_chat_under_this_one(acm):
    chat = scene("codex", PurePosixPath(FOREIGN[0]))
    (hit,) = acm.json("search", "arrange", "--all")["hits"]
    assert hit["project"] == FOREIGN[0]
    chat.chat.path.unlink()
    assert listing(acm) == {}
    assert hits(acm, "arrange") == []
