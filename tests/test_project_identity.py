"""Clones are one project while they have one origin.

When they part, each keeps what was written in it.
"""

import shutil
import time

import pytest

from support.chats import ClaudeChat
from support.reading import listing
from support.repos import git, make_repo
from support.store import sql

STARTER = "https://example.com/kit/starter.git"


class Clone:
    def __init__(self, acm, source, folder):
        git(source, "clone", "--quiet", ".", folder)
        self.folder, self.acm = folder, acm.using(cwd=folder)
        self.point_at(STARTER)

    def point_at(self, origin):
        git(self.folder, "remote", "set-url", "origin", origin)

    def leave(self):
        self.point_at(f"https://example.com/me/{self.folder.name}.git")

    def write(self):
        self.acm("note", f"Written in {self.folder.name}", "--tier", "long")
        self.chat = ClaudeChat(self.folder, [{"user": f"Said in {self.folder.name}"}]).id


def notes(acm):
    return sorted(note["text"] for note in acm.json("notes").get("notes", ()))


@pytest.fixture
def clones(acm, project, tmp_path):
    """Two clones of one starter, each with a note and a chat."""
    pair = [Clone(acm, project, tmp_path / name) for name in ("anna", "bert")]
    for clone in pair:
        clone.write()
    assert notes(pair[0].acm) == ["Written in anna", "Written in bert"]
    return pair


def assert_parted(*clones):
    for clone in clones:
        other = "bert" if clone.folder.name == "anna" else "anna"
        assert notes(clone.acm) == [f"Written in {clone.folder.name}"]
        assert list(listing(clone.acm)) == [clone.chat]
        assert other not in clone.acm("--json") + clone.acm("search", "written said", "--json")


@pytest.mark.parametrize("leaving", [[0], [1], [0, 1]], ids=["first", "second", "both"])
@pytest.mark.parametrize("step", [1, -1], ids=["first asks", "second asks"])
def test_clones_part_when_their_origins_do_whichever_is_asked(clones, leaving, step):
    for number in leaving:
        clones[number].leave()
    assert_parted(*clones[::step])


def test_a_store_in_which_they_are_already_fused_parts_them(clones, state):
    """The first release kept every origin, and knew a clone only by its path and inode."""
    sql(state, "DELETE FROM aliases WHERE kind IN ('tree', 'commit')")
    for clone in clones:
        clone.leave()
        sql(
            state,
            "INSERT INTO aliases SELECT 'remote', ?, id FROM projects",
            f"example.com/me/{clone.folder.name}",
        )
    assert_parted(*clones)


def test_a_later_clone_of_the_starter_joins_neither(acm, project, clones, tmp_path):
    for clone in clones:
        clone.leave()
    assert notes(Clone(acm, project, tmp_path / "cleo").acm) == []


def test_clones_that_follow_a_moved_origin_in_turn_end_as_one_with_all_their_notes(clones):
    for clone in clones:
        clone.point_at("https://example.com/kit/renamed.git")
        clone.acm("note", f"After the move, in {clone.folder.name}")
    assert len(notes(clones[0].acm)) == len(notes(clones[1].acm)) == 4
    assert set(listing(clones[0].acm)) == {clone.chat for clone in clones}


def test_the_notes_of_a_deleted_clone_follow_a_moved_origin(clones):
    shutil.rmtree(clones[0].folder)
    clones[1].point_at("https://example.com/kit/renamed.git")
    assert notes(clones[1].acm) == ["Written in anna", "Written in bert"]


def test_a_clone_takes_what_was_written_in_its_removed_worktree_and_before_it_was_renamed(
    acm, clones, tmp_path
):
    anna, bert = clones
    git(bert.folder, "worktree", "add", "--quiet", tmp_path / "side")
    acm.using(cwd=tmp_path / "side")("note", "Written beside")
    git(bert.folder, "worktree", "remove", tmp_path / "side")
    bert.leave()
    renamed = acm.using(cwd=bert.folder.rename(tmp_path / "renamed"))
    assert notes(renamed) == ["Written beside", "Written in bert"]
    assert notes(anna.acm) == ["Written in anna"]


def test_a_chats_thread_and_records_and_the_projects_restriction_go_with_its_clone(clones, connect):
    anna, bert = clones
    server = connect("claude", bert.chat, cwd=bert.folder)
    server.call("context", thread="Invoices")
    server.call("record", action_type="test", summary="Ran them", outcome="Green")
    anna.acm("config", "agents", "claude")
    bert.leave()
    assert server.call("context", full=True)["thread"]["name"] == "Invoices"
    assert "Ran them" in bert.acm("log")
    assert "claude" in bert.acm("config", "agents")
    assert "Invoices" not in anna.acm("context")
    assert "Ran them" not in anna.acm("log")


def test_a_backup_from_before_they_parted_does_not_join_them_again(clones):
    backup = clones[0].acm.json("backup")["path"]
    clones[1].leave()
    assert_parted(*clones)
    clones[0].acm("restore", backup)
    assert_parted(*clones)


def test_forgetting_one_that_has_left_spares_the_other(clones):
    clones[1].leave()
    clones[1].acm("forget", "project", "--yes")
    assert_parted(clones[0])


def test_forget_names_every_folder_of_the_project_before_it_asks(clones, tmp_path):
    git(clones[0].folder, "worktree", "add", "--quiet", tmp_path / "side")
    clones[0].acm("status")
    question = clones[1].acm.run("forget", "project", stdin="n\n", code=1).stderr
    assert [name for name in ("anna", "bert", "side") if str(tmp_path / name) not in question] == []


@pytest.fixture(params=["by a commit", "by its inode alone"])
def noted(request, acm, state):
    """A repository with a note. The first release knew no commit of it."""
    if request.param == "by its inode alone":
        time.sleep(1)  # git logs in whole seconds
    acm("note", "Written before", "--tier", "long")
    if request.param == "by its inode alone":
        sql(state, "DELETE FROM aliases WHERE kind IN ('tree', 'commit')")


def test_a_new_repository_at_a_deleted_ones_path_starts_afresh(acm, project, noted):
    ClaudeChat(project, [{"user": "Said before"}])
    shutil.rmtree(project)
    make_repo(project, {"other.md": "Another\n"})
    chat = ClaudeChat(project, [{"user": "Said since"}], at=time.time())
    assert notes(acm) == []
    assert list(listing(acm)) == [chat.id]
    acm("forget", "project", "--yes")
    assert len(acm.json("search", "before", "--all")["hits"]) == 2


def test_a_repository_that_is_put_back_from_a_copy_keeps_its_notes(acm, project, tmp_path, noted):
    shutil.copytree(project, tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(project)
    (tmp_path / "copy").rename(project)
    assert notes(acm) == ["Written before"]


def test_a_renamed_repository_keeps_its_chats_when_another_takes_its_old_path(
    acm, project, tmp_path
):
    before = ClaudeChat(project, [{"user": "Said before"}])
    acm("index")
    renamed = acm.using(cwd=project.rename(tmp_path / "renamed"))
    renamed("status")
    make_repo(project, {"other.md": "Another\n"})
    since = ClaudeChat(project, [{"user": "Said since"}], at=time.time())
    assert (list(listing(acm)), list(listing(renamed))) == ([since.id], [before.id])
    assert [hit["text"] for hit in renamed.json("search", "said")["hits"]] == ["Said before"]


@pytest.mark.parametrize("step", [1, -1], ids=["first asks", "second asks"])
@pytest.mark.parametrize("leaving", [0, 1])
def test_two_clones_that_had_one_path_in_turn_each_keep_their_own(
    acm, project, tmp_path, leaving, step
):
    clones = []
    for name in ("anna", "bert"):
        clone = Clone(acm, project, tmp_path / "starter")
        clone.acm("note", f"Written in {name}")
        chat = ClaudeChat(clone.folder, [{"user": f"Said in {name}"}], at=time.time())
        time.sleep(max(chat.clock - time.time(), 0) + 0.02)  # its messages are dated a little ahead
        clone.chat = chat.id
        if name == "anna":
            clone.folder = clone.folder.rename(tmp_path / name)
            clone.acm = acm.using(cwd=clone.folder)
            clone.acm("status")
        clones.append((name, clone))
    clones[leaving][1].leave()
    for name, clone in clones[::step]:
        assert (notes(clone.acm), list(listing(clone.acm))) == (
            [f"Written in {name}"],
            [clone.chat],
        )


def test_a_repository_at_a_deleted_clones_path_is_not_erased_with_the_other_clone(clones):
    anna, bert = clones
    shutil.rmtree(bert.folder)
    make_repo(bert.folder, {"other.md": "Another\n"})
    since = ClaudeChat(bert.folder, [{"user": "Said since"}], at=time.time())
    assert set(listing(anna.acm)) == {anna.chat, bert.chat}
    anna.acm("forget", "project", "--yes")
    assert list(listing(bert.acm)) == [since.id]


def test_a_worktrees_path_that_another_repository_uses_next_brings_no_chats(acm, project, tmp_path):
    side = tmp_path / "side"
    git(project, "worktree", "add", "--quiet", side)
    before = ClaudeChat(side, [{"user": "Said before"}])
    acm("index")
    git(project, "worktree", "remove", side)
    other = acm.using(cwd=make_repo(tmp_path / "other", {"other.md": "Another\n"}))
    git(other.cwd, "worktree", "add", "--quiet", side)
    since = ClaudeChat(side, [{"user": "Said since"}], at=time.time())
    assert (list(listing(other)), list(listing(acm))) == ([since.id], [before.id])
    other("forget", "project", "--yes")
    assert list(listing(acm)) == [before.id]


def test_a_worktree_keeps_its_chats_through_a_move_of_its_repository(acm, project, tmp_path):
    side = acm.using(cwd=tmp_path / "side")
    git(project, "worktree", "add", "--quiet", side.cwd)
    chat = ClaudeChat(side.cwd, [{"user": "Said before"}])
    side("note", "Written before")
    moved = project.rename(tmp_path / "moved")
    side("status")
    git(moved, "worktree", "repair")
    assert (notes(side), list(listing(side))) == (["Written before"], [chat.id])


def test_a_new_folder_at_a_deleted_repositorys_path_keeps_its_notes_through_git_init(acm, project):
    acm("note", "Written before")
    shutil.rmtree(project)
    project.mkdir()
    acm("note", "Written since")
    assert notes(acm) == ["Written since"]
    make_repo(project, {"other.md": "Another\n"})
    assert notes(acm) == ["Written since"]


def test_a_repository_that_was_without_its_git_folder_for_a_while_has_its_own_again(
    acm, project, tmp_path
):
    acm("note", "Written before")
    chat = ClaudeChat(project, [{"user": "Said before"}])
    (project / ".git").rename(tmp_path / "aside")
    acm("status")
    (tmp_path / "aside").rename(project / ".git")
    assert (notes(acm), list(listing(acm))) == (["Written before"], [chat.id])


def test_a_new_repository_that_is_given_the_old_ones_origin_has_its_chats_again(clones):
    anna, bert = clones
    shutil.rmtree(bert.folder)
    make_repo(bert.folder, {"other.md": "Another\n"})
    assert notes(bert.acm) == []
    git(bert.folder, "remote", "add", "origin", STARTER)
    assert set(listing(bert.acm)) == {anna.chat, bert.chat}


def test_forget_names_the_folder_above_in_which_one_of_the_chats_was_started(acm, project):
    ClaudeChat(project.parent, [{"user": "Mend it", "actions": [{"edit": str(project / "a.py")}]}])
    assert (
        f"started in {project.parent} " in acm.run("forget", "project", stdin="n\n", code=1).stderr
    )


def test_excluding_a_clone_spares_the_chats_of_a_deleted_one(clones):
    anna, bert = clones
    anna.acm("index")
    shutil.rmtree(bert.folder)
    anna.acm("config", "exclude", anna.folder)
    assert [hit["text"] for hit in anna.acm.json("search", "said", "--all")["hits"]] == [
        "Said in bert"
    ]
