"""Play the user in a real agent's own interface, which runs in the sandbox's tmux."""

import contextlib
import shlex
import time

from rig.agents.common import merge

from .chats import random_hex
from .sandbox import throwaway_home, until
from .tmux import Tmux

COMMANDS = {
    "claude": "claude --permission-mode default",
    "codex": "codex --no-daemon",  # the daemon would outlive the window
    "copilot": "copilot",
    "gemini": "gemini --skip-trust",
    "opencode": "opencode",
    "kilo": "kilo",
    "pi": "pi",
}
TRUST_QUESTION = {"codex": "Trust and continue", "copilot": "Do you trust the files"}
READY = {
    "claude": "mode on",
    "codex": "Ask Codex to do anything",
    "copilot": "/ commands",
    "gemini": "Type your message",
    "opencode": "Ask anything",
    "kilo": "Ask anything",
    "pi": "(auto)",
}
EXITED = "The agent has exited"
SCREEN_SECONDS = 90
KEY_SECONDS = 5
KEY_TRIES = 6
ECHO_SECONDS = 0.5  # for a key to show
PAUSE_SECONDS = 1  # between keys that must not be read together
ROWS = 50
HOOKS_PAGE_COLUMNS = 200


class Terminal:
    """The user's screen and keyboard."""

    def __init__(self, socket=None):
        # A socket of its own, since a server that has just been killed may still hold the last one.
        self.tmux = Tmux(socket or f"user-{random_hex(digits=6)}")

    def screen(self):
        return self.tmux("capture-pane", "-p")

    def wait_for(self, text):
        try:
            until(lambda: text in self.screen(), SCREEN_SECONDS)
        except AssertionError:
            raise AssertionError(f"{text!r} never came on the screen") from None

    def wait_for_keyboard(self):
        """Return once a key shows: an agent may drop those that come while it loads a chat."""

        def is_heard():
            self.tmux("send-keys", "-l", "§")
            time.sleep(ECHO_SECONDS)
            return "§" in self.screen()

        until(is_heard, SCREEN_SECONDS)
        self.tmux("send-keys", "C-u")
        until(lambda: "§" not in self.screen(), SCREEN_SECONDS)

    def answer(self, question, key):
        """Press the key until the question goes: agents drop keys while a dialog opens."""
        self.wait_for(question)
        for _ in range(KEY_TRIES):
            self.tmux("send-keys", key)
            with contextlib.suppress(AssertionError):
                until(lambda: question not in self.screen(), KEY_SECONDS)
                return
        raise AssertionError(f"{key} did not answer {question!r}")

    def escape(self):
        """Press Escape, and pause: with the next key straight after it, it is read as Alt."""
        self.tmux("send-keys", "Escape")
        time.sleep(PAUSE_SECONDS)

    def type(self, line):
        """Type a line that is not on the screen yet."""
        self.tmux("send-keys", "-l", "--", line)
        self.wait_for(line)
        self.tmux("send-keys", "End")  # Enter straight after text is taken for a pasted line break

    def submit(self, line):
        self.type(line)
        self.tmux("send-keys", "Enter")

    def slash_command(self, line):
        """Submit a command until it leaves the prompt: Codex refuses some as its servers start."""
        self.type(line)
        self.answer(line, "Enter")

    def leave(self, agent):
        """Tell an agent to exit. Copilot may never run a command that is typed as its turn ends."""
        if agent == "copilot":
            until(lambda: "esc interrupt" not in self.screen(), SCREEN_SECONDS)
        self.submit("/quit" if agent == "pi" else "/exit")


@contextlib.contextmanager
def terminal(agent, folder, *flags, env=None, columns=160, is_trusted=False):
    """Yield a Terminal with the agent at its prompt.

    The agent is told to exit at the end, so that its transcript is whole. `is_trusted` says that
    the user has trusted the folder in an earlier run.
    """
    home = throwaway_home()
    if agent == "claude":  # its own question about trust defaults to "No, exit"
        merge(home / ".claude.json", projects={str(folder): {"hasTrustDialogAccepted": True}})
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    command = shlex.join(["env", *variables, *COMMANDS[agent].split(), *flags])
    line = f"{command}; echo {EXITED}; cat"  # cat keeps the last screen
    user = Terminal()
    user.tmux("new-session", "-d", "-x", columns, "-y", ROWS, "-c", folder, line)
    try:
        if agent in TRUST_QUESTION and not is_trusted:
            user.answer(TRUST_QUESTION[agent], "Enter")
        user.wait_for(READY[agent])
        yield user
        user.leave(agent)
        user.wait_for(EXITED)
    finally:
        print(user.screen())  # pytest shows it when the test has failed
        user.tmux("kill-server")


def trust_codex_hooks(project):
    """Play the user, in Codex's own interface, through /hooks. Return the page that it shows."""
    tmux = Terminal().tmux
    config = throwaway_home() / ".codex/config.toml"
    page = ""
    keys = {
        "Trust this folder?": "Enter",
        "Continue without trusting": "Escape",
        "t trust all": "t",
        "view and manage lifecycle hooks": "Enter",
        "Ask Codex to do anything": "/hooks",
    }

    def key_for(screen):
        for words, key in keys.items():
            if words in screen:
                return key
        return "BSpace"

    def respond():
        """Press one key, and return whether the hooks are trusted.

        Keys are dropped while a page opens, so go by what is on the screen each time.
        """
        nonlocal page
        screen = tmux("capture-pane", "-p")
        if "t trust all" in screen:
            page = screen
        tmux("send-keys", key_for(screen))
        time.sleep(PAUSE_SECONDS)  # keys that come faster count as pasted text
        return "trusted_hash" in config.read_text()

    size = ["-x", HOOKS_PAGE_COLUMNS, "-y", ROWS]
    tmux("new-session", "-d", *size, "-c", project, "codex", "--no-daemon")
    try:
        until(respond, timeout=180)
    finally:
        print(tmux("capture-pane", "-p"))
        tmux("kill-server")
    return page
