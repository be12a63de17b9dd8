"""A repository may have come from anyone.

Looking at it runs nothing of its own, and reads nothing outside it.
"""

import os
from pathlib import Path

import pytest

from support.chats import ClaudeChat
from support.repos import commit, git, make_repo, write


@pytest.mark.parametrize(
    "setting", ["core.fsmonitor", "filter.tidy.clean", "filter.tidy.process", "filter.a=b.clean"]
)
@pytest.mark.parametrize("folder", [".", "vendor"])
def test_no_command_in_its_settings_is_run(acm, project, tmp_path, setting, folder):
    files = {".gitattributes": "a.md filter=tidy\nb.md filter=a=b\n", "a.md": "a\n", "b.md": "b\n"}
    make_repo(project / "vendor", files)
    commit(project, files)
    git(project / folder, "config", setting, f"touch {tmp_path}/ran; false")
    for name in ("a.md", "b.md"):
        os.utime(project / folder / name, (0, 0))  # so that git has to read it
    write(project / "README.md", "changed\n")
    acm("note", "see nothing.md")
    handoff = acm.json("resume", ClaudeChat(project, [{"user": "Go"}]).id)
    assert not (tmp_path / "ran").exists()
    assert handoff["git"]["uncommitted"] == ["README.md"]


def test_a_context_file_that_is_a_link_to_another_of_the_projects_files_is_not_read(acm, project):
    write(project / ".env", "SMTP_LOGIN=otter\n")
    (project / ".context").mkdir()
    (project / ".context/CONTEXT.md").symlink_to("../.env")
    result = acm.json("context")
    assert "otter" not in str(result)
    assert "leads out of its folder" in result["problems"][0]
    assert b"otter" not in Path(acm.json("backup")["path"]).read_bytes()


def test_a_note_may_name_a_file_in_a_folder_whose_name_is_not_utf_8(acm, project):
    write(project / os.fsdecode(b"caf\xe9/report.md"), "x")
    assert acm.json("note", "see report.md")["id"]


def test_the_placeholder_of_a_reftable_repository_is_not_taken_for_its_branch(acm, project):
    write(project / ".git/HEAD", "ref: refs/heads/.invalid\n")
    assert ".invalid" not in acm("resume", ClaudeChat(project, [{"user": "Go"}]).id)
