"""An agent whose very first start comes after `acm setup`."""

import pytest

from support.live import call


@pytest.fixture
def new_kilo(home, project):
    """Leave Kilo no settings of the user's, by making the rig's those of the project."""
    folder = home / ".config/kilo"
    (folder / "config.json").rename(project / "kilo.json")
    (folder / ".bash-permission-migrated").unlink()


def test_kilo_still_asks_before_a_shell_command_also_once_acm_is_removed(
    acm, rig, project, new_kilo
):
    step = "@shell git init forbidden"
    acm("setup", "kilo")
    run = rig.run("kilo", call("note_add", text="Trains leave at nine"), step, code=None)
    assert "Trains leave at nine" in acm("notes")
    assert "auto-rejecting" in run.stderr

    acm("setup", "--remove")
    assert "auto-rejecting" in rig.run("kilo", step, code=None).stderr
    assert not (project / "forbidden").exists()
