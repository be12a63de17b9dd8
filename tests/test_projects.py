"""What counts as one project, for its notes and for its chats."""

import os
import shutil

import pytest

from support.chats import CodexChat
from support.mcp import STATELESS
from support.reading import cursor_chat, cursor_user, listing, simple_chat
from support.repos import commit, git, make_repo, write
from support.samples import EVERY


def everyone(folder):
    """A chat in each agent."""
    folder.mkdir(parents=True, exist_ok=True)
    return {simple_chat(agent, folder, "Plan it") for agent in EVERY}


def chats_in(acm, folder):
    return listing(acm.using(cwd=folder)).keys()


def notes(result):
    return [note["text"] for note in result.get("notes", ())]


def notes_in(acm, folder):
    return notes(acm.using(cwd=folder).json("context"))


def worktree(project, folder):
    git(project, "worktree", "add", "--quiet", "-b", folder.name, folder)
    return folder


def link(path, target):
    path.symlink_to(target)
    return path


SAME = {
    "subfolder": lambda project, spare: project / "web/src",
    "worktree": lambda project, spare: worktree(project, spare / "trains"),
    "worktree inside": lambda project, spare: worktree(project, project / ".trees/trains"),
    "subfolder of a worktree": lambda project, spare: worktree(project, spare / "trains") / "web",
}
OTHER = {
    "longer name": lambda project: make_repo(project.with_name("trip-2")),
    "plain folder with a longer name": lambda project: project.with_name("trip-web"),
    "parent": lambda project: project.parent,
    "nested repository": lambda project: make_repo(project / "vendor/lib"),
    "same name": lambda project: make_repo(project.parent / "old/trip"),
}


@pytest.mark.parametrize("case", SAME)
def test_one_project(acm, project, tmp_path, case):
    folder = SAME[case](project, tmp_path)
    chats = everyone(project) | everyone(folder)
    acm.using(cwd=folder).run("note", "Use tabs")
    assert chats_in(acm, project) == chats
    assert chats_in(acm, folder) == chats
    assert notes_in(acm, project) == ["Use tabs"]


@pytest.mark.parametrize("case", OTHER)
def test_two_projects(acm, project, case):
    folder = OTHER[case](project)
    ours, theirs = everyone(project), everyone(folder)
    acm("note", "Use tabs")
    assert chats_in(acm, project) == ours
    assert chats_in(acm, folder) == theirs
    assert not notes_in(acm, folder)


def test_a_symlinked_spelling_is_the_same_project(acm, project, tmp_path):
    spelling = link(tmp_path / "link", project)
    chats = everyone(project) | {
        simple_chat(agent, spelling, "go") for agent in ("opencode", "gemini", "copilot")
    }
    edited = CodexChat(spelling, [{"user": "go", "actions": [{"edit": "a.py"}]}]).id
    acm("note", "Use tabs", "--repo", spelling)
    assert listing(acm).keys() == listing(acm, "--repo", spelling).keys() == chats | {edited}
    assert notes_in(acm, project) == ["Use tabs"]
    handoff = acm.json("resume", edited, "--repo", spelling)
    assert (handoff["files"], handoff.get("warning")) == (["a.py"], None)


def test_a_submodule_is_a_project_of_its_own(acm, project, tmp_path):
    git(
        project,
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "--quiet",
        "add",
        make_repo(tmp_path / "lib"),
        "lib",
    )
    ours, theirs = simple_chat("codex", project, "go"), simple_chat("codex", project / "lib", "go")
    assert (chats_in(acm, project), chats_in(acm, project / "lib")) == ({ours}, {theirs})


def test_the_worktrees_of_a_bare_repository_are_one_project(acm, project, tmp_path):
    git(tmp_path, "clone", "--quiet", "--bare", project, bare := tmp_path / "trip.git")
    first, second = worktree(bare, tmp_path / "a"), worktree(bare, tmp_path / "b")
    chats = everyone(first)
    assert chats_in(acm, second) == chats


def test_folders_whose_slugs_collide_keep_their_chats_apart(acm, tmp_path):
    folders = [make_repo(tmp_path / name) for name in ("my-app", "my_app", "my/app")]
    chats = [everyone(folder) for folder in folders]
    assert [chats_in(acm, folder) for folder in folders] == chats


def test_a_cursor_chat_that_could_be_either_projects_is_named_and_given_to_neither(acm, tmp_path):
    folders = [make_repo(tmp_path / name) for name in ("my-app", "my_app")]
    chat = cursor_chat(folders[0], cursor_user("No path in here"))
    for found in (acm.using(cwd=folder).json("chats") for folder in folders):
        assert "chats" not in found
        assert chat in found["problems"][0]


def test_the_chats_of_this_worktree_come_first(acm, project, tmp_path):
    tree = worktree(project, tmp_path / "trains")
    here, there = simple_chat("codex", project, "go"), simple_chat("codex", tree, "go")
    assert (list(chats_in(acm, project)), list(chats_in(acm, tree))) == (
        [here, there],
        [there, here],
    )


def test_a_removed_worktrees_chats_stay_once_seen(acm, project, tmp_path):
    tree = worktree(project, tmp_path / "trains")
    chats = everyone(tree) | everyone(tree / "web")
    assert chats_in(acm, project) == chats
    git(project, "worktree", "remove", "--force", tree)
    assert chats_in(acm, project) == chats


def test_another_repository_in_a_removed_worktrees_place_keeps_its_chats(acm, project, tmp_path):
    tree = worktree(project, tmp_path / "trains")
    acm("chats")
    git(project, "worktree", "remove", tree)
    # It was made before its chats, some of which are backdated.
    os.utime(make_repo(tree) / ".git/description", (1, 1))
    chats = everyone(tree)
    assert acm.using(cwd=tree).json("index")["indexed"] == len(chats)
    assert not chats_in(acm, project)


def test_a_deleted_subfolders_chats_stay(acm, project):
    chats = everyone(project / "web")
    (project / "web").rmdir()
    assert chats_in(acm, project) == chats


def test_a_moved_repository_keeps_its_notes_and_chats(acm, project, tmp_path):
    edited = CodexChat(project, [{"user": "go", "actions": [{"edit": "a.py"}]}]).id
    chats = everyone(project) | everyone(project / "web") | {edited}
    acm("note", "Use tabs")
    moved = project.rename(tmp_path / "journey")
    assert notes_in(acm, moved) == ["Use tabs"]
    assert chats_in(acm, moved) == chats
    handoff = acm.using(cwd=moved).json("resume", edited)
    assert (handoff["files"], handoff.get("warning")) == (["a.py"], None)


def test_clones_of_one_remote_are_one_project_however_it_is_spelled(acm, project, tmp_path):
    clone, other = make_repo(tmp_path / "clone"), make_repo(tmp_path / "other")
    git(project, "remote", "add", "origin", "git@example.invalid:team/trip.git")
    git(clone, "remote", "add", "origin", "https://user:word@example.invalid/team/trip")
    git(other, "remote", "add", "origin", "git@example.invalid:team/trip-2.git")
    acm("note", "Use tabs")
    assert (notes_in(acm, clone), notes_in(acm, other)) == (["Use tabs"], [])


def test_outside_git_the_folder_is_the_project_and_git_init_changes_nothing(acm, tmp_path):
    chats = everyone(tmp_path)
    acm.using(cwd=tmp_path).run("note", "Use tabs")
    assert "git" not in acm.using(cwd=tmp_path).json("resume", min(chats))
    make_repo(tmp_path)
    assert notes_in(acm, tmp_path) == ["Use tabs"]
    assert chats_in(acm, tmp_path) == chats


def test_a_repository_in_the_home_does_not_swallow_the_folders_below_it(acm, home):
    make_repo(home)
    first, second = (write(home / name / "a.md", "").parent for name in ("one", "two"))
    acm.using(cwd=first).run("note", "Use tabs")
    assert (notes_in(acm, first), notes_in(acm, second)) == (["Use tabs"], [])


@pytest.mark.parametrize("where", ["home", "/"])
def test_the_home_and_the_root_are_no_project(acm, connect, project, home, where):
    folder = home if where == "home" else home / "/"
    server = connect("cursor", cwd=folder)
    for tool, arguments in [
        ("context", {}),
        ("chats", {}),
        ("resume", {}),
        ("note_add", {"text": "Lost"}),
    ]:
        assert "repo_path" in server.error(tool, **arguments)["message"]
    assert "--repo" in acm.using(cwd=folder).run("context", code=1).stderr
    server.call("note_add", text="Use tabs", repo_path=project)
    assert notes_in(acm, project) == ["Use tabs"]


def test_the_home_is_a_project_when_it_is_asked_for(connect, home):
    server = connect()
    server.call("note_add", text="Use tabs", repo_path="~")
    assert notes(server.call("context", repo_path=home)) == ["Use tabs"]
    assert not notes(server.call("context"))


@pytest.mark.parametrize("protocol", [None, STATELESS])
def test_the_clients_roots_name_the_project_and_repo_path_overrules_them(
    acm, connect, home, tmp_path, protocol
):
    folder = make_repo(tmp_path / "旅行 100%")
    acm.using(cwd=folder).run("note", "Use tabs")
    server = connect("cursor", cwd=home, roots=[folder], protocol=protocol)
    assert notes(server.call("context")) == ["Use tabs"]
    assert not notes(server.call("context", repo_path=acm.cwd))


@pytest.mark.parametrize("form", ["{0}", "{0},{1}", '["{0}", "{1}"]', "${{workspaceFolder}},{0}"])
def test_cursors_variable_names_the_project(acm, connect, project, home, tmp_path, form):
    acm("note", "Use tabs")
    server = connect(
        "cursor", cwd=home, roots=[], env={"WORKSPACE_FOLDER_PATHS": form.format(project, tmp_path)}
    )
    assert notes(server.call("context")) == ["Use tabs"]


def test_codexs_metadata_names_the_project(acm, connect, project, home):
    acm("note", "Use tabs")
    server = connect("codex", cwd=home)
    server.cwd = project
    assert notes(server.call("context")) == ["Use tabs"]


def test_a_path_that_is_no_folder_is_refused(connect, project, tmp_path):
    server = connect()
    for path in (tmp_path / "typo", project / "README.md/x", "a\0b"):
        assert server.error("note_add", text="Lost", repo_path=path)["error"] in (
            "no_project",
            "bad_argument",
        )


def test_a_server_outlives_the_folder_that_it_started_in(connect, project, tmp_path):
    tree = worktree(project, tmp_path / "trains")
    server = connect("claude", cwd=tree)
    server.call("note_add", text="Use tabs")
    shutil.rmtree(tree)
    assert notes(server.call("context", repo_path=project)) == ["Use tabs"]


def test_without_git_on_the_path(acm, project, tmp_path, sandbox):
    commit(project, {"web/a.js": ""})
    tree = worktree(project, tmp_path / "trains")
    (sandbox.bin / "git").unlink()
    chat = CodexChat(tree / "web", [{"user": "go", "actions": [{"edit": "a.js"}]}])
    acm.using(cwd=tree).run("note", "Keep web/a.js small")
    assert notes_in(acm, project / "web") == ["Keep web/a.js small"]
    handoff = acm.json("resume")
    assert (handoff["chat"], handoff["files"], handoff["git"]) == (
        chat.id,
        ["web/a.js"],
        {"branch": "main"},
    )


def test_a_repository_with_another_remote_does_not_inherit_the_project_whose_path_it_took(
    acm, project
):
    git(project, "remote", "add", "origin", "https://example.com/team/trip.git")
    note = acm.json("note", "Amounts are integer cents")["id"]
    moved = project.rename(project.with_name("moved"))
    make_repo(project)
    git(project, "remote", "add", "origin", "https://example.com/team/other.git")
    assert "notes" not in acm.json("context")
    assert [one["id"] for one in acm.using(cwd=moved).json("context")["notes"]] == [note]
