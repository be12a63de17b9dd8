"""`acm completion`, as Tab is pressed in each real shell."""

import shutil

import pytest

from support.repos import write
from support.sandbox import SYSTEM_PATH
from support.tmux import Tmux

# How each shell starts, where the script is saved, and what loads it.
WAYS = {
    "bash": ("bash --norc -i", ".acm.bash", ". ~/.acm.bash"),
    "zsh": ("zsh -f", ".acm.zsh", "autoload compinit; compinit -u; . ~/.acm.zsh"),
    "zsh-fpath": ("zsh -f", ".zfunc/_acm", "fpath+=(~/.zfunc); autoload compinit; compinit -u"),
    "fish": ("fish", ".config/fish/completions/acm.fish", "set fish_autosuggestion_enabled 0"),
}
COMPLETED = {
    "acm dele": "acm delegate",
    "acm --profile work comp": "acm --profile work completion",
    "acm delegate cod": "acm delegate codex",
    "acm delegate codex x --work": "acm delegate codex x --worktree",
    "acm note x --tier l": "acm note x --tier long",
    "acm mark --reason x n_1 pi": "acm mark --reason x n_1 pinned",
    "acm setup codex gem": "acm setup codex gemini",
    "acm import READ": "acm import README.md",
    "acm import ~/.acm.n": "acm import ~/.acm.notes",
    "acm --repo ~/.acm.n": "acm --repo ~/.acm.notes",
    "acm resume cod": "acm resume codex",
    "acm delegate au": "acm delegate auto",
    "acm config panes tm": "acm config panes tmux",
    "acm config fallback codex gem": "acm config fallback codex gemini",
    "acm config exclude READ": "acm config exclude README.md",
    "acm config panes off --uns": "acm config panes off --unset",
    "acm chats --prof": "acm chats --profile",
    "acm chats --harness ki": "acm chats --harness kilo",
}


@pytest.mark.parametrize("way", WAYS)
def test_tab_completes_commands_flags_choices_and_files(acm, home, project, sandbox, way):
    command, place, opening = WAYS[way]
    shell, *flags = command.split()
    program = shutil.which(shell, path=SYSTEM_PATH)
    if not program:
        pytest.skip(f"{shell} is not installed")
    write(home / place, acm("completion", shell))
    write(home / ".acm.notes", "")
    (sandbox.bin / "acm").symlink_to(acm.script)  # fish completes only what it can run
    (home / ".local/share/fish/generated_completions").mkdir(parents=True)  # or it makes them
    tmux = Tmux("user")
    tmux("new-session", "-d", "-s", "user", "-x", 200, "-c", project, "env", program, *flags)
    tmux("send-keys", "-t", "user", f"{opening}; printf 'is %s\\n' ready", "Enter")
    tmux.shows("user", "is ready")
    for typed, completed in COMPLETED.items():
        tmux("send-keys", "-t", "user", "C-u", typed, "Tab")
        assert "not found" not in tmux.shows("user", completed)


def test_another_shell_is_refused(acm):
    assert "bash, zsh, fish" in acm.run("completion", "tcsh", code=2).stderr
