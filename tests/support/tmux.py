"""A real tmux server, on a socket in the sandbox."""

import os
import subprocess

from .sandbox import until


class Tmux:
    """The tmux server on one named socket."""

    def __init__(self, socket):
        self.socket = socket

    def __call__(self, *args):
        """Run a tmux command and return what it printed."""
        command = ["tmux", "-u", "-L", self.socket, "-f", "/dev/null", *map(str, args)]
        # Without env, a child gets the LINES and COLUMNS that readline sets behind os.environ.
        return subprocess.run(command, env=os.environ, capture_output=True, encoding="utf-8").stdout

    def screen(self, pane):
        """Return the pane's rows, with those that have scrolled away."""
        return self("capture-pane", "-p", "-S", "-200", "-t", pane).rstrip()

    def shows(self, pane, *texts):
        """Wait until the screen holds all of these, and return it."""
        screen = ""

        def matches():
            nonlocal screen
            screen = self.screen(pane)
            return all(text in screen for text in texts)

        try:
            until(matches)
        except AssertionError:
            raise AssertionError(f"not all of {texts} are on the screen:\n{screen}") from None
        return screen
