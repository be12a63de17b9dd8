"""A repository may have come from anyone. Looking at it runs nothing of its own, and reads nothing outside it."""

import os

import pytest

from support.chats import ClaudeChat
from support.repos import commit, git, make_repo, write


@pytest.mark.parametrize("setting", ["core.fsmonitor", "filter.tidy.clean", "filter.tidy.process", "filter.a=b.clean"])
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
