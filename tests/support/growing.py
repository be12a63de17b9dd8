"""Append to a chat, rewind it and replace its file at random, and read it on after each change."""

import random
from contextlib import closing

from . import inner
from .chats import iso, new_id
from .pi import PiChat
from .reading import cursor_reply
from .repos import write
from .scenes import SCENES, scene

AGENTS = [*SCENES, "pi"]
STEPS = 45
LEAST_READ_ON = 10  # reads from a bookmark, with fewer of which a play has shown little
STEPS_BETWEEN_READS = (1, 1, 1, 6)
TURNS_REWOUND = (1, 1, 1, 2, 3, 8)
APPROVAL_CHANCE = 0.5
SEND_OFF_CHANCE = 0.3
REWIND_CHANCE = 0.6
EARLY_READ_CHANCE = 0.3  # that a read comes while a step is half written
REPLACEMENT_CHANCE = 0.06
UNWRITTEN_BYTES = (0, 1, 9)  # of a step's first line, at an early read
RECENT_WORDS = 8
RECENT_MESSAGES = 5
# There are few of these ids, so that steps often meet on the same one.
TASK_IDS = 4
SERVER_IDS = 2
TO_DO_IDS = 3
PAUSE_SECONDS = 4000  # after an hour, a message is no longer waited for


class PiScene(PiChat):
    """As much of a scene as pi records."""

    def edit(self, path):
        self.use("write", {"path": path}, "Written")

    def run(self, command, output, exit=0):
        ending = f"\n\nCommand exited with code {exit}" if exit else ""
        self.use("bash", {"command": command}, output + ending, failed=bool(exit))

    def mark(self):
        return self.leaf

    def rewind(self, mark):
        self.leaf = mark


class Player:
    """Takes random steps in a chat. Each method is one, given a word that is new to the chat."""

    STEPS = "ask ask say say edit run refuse propose send_off help hear_back rewind"
    AFTER_REWIND = ("ask",)

    def __init__(self, chat, dice):
        self.chat = chat
        self.dice = dice
        self.marks = []
        self.helpers = []
        self.words = []  # of the steps so far

    def step(self):
        """Take one of the STEPS, at random."""
        word = f"word{len(self.words)}."
        name = self.dice.choice(self.STEPS.split())
        getattr(self, name)(word)
        self.words.append(word)

    def earlier_word(self):
        return self.dice.choice(self.words[-RECENT_WORDS:] or ["none"])

    def ask(self, word):
        if hasattr(self.chat, "mark"):
            self.marks.append(self.chat.mark())
        self.chat.ask(f"Please see to {word}")

    def say(self, word):
        self.chat.say(f"I have seen to {word}")

    def edit(self, word):
        self.chat.edit(f"{word}md")

    def run(self, word):
        if hasattr(self.chat, "run"):
            self.chat.run(f"make {word}", f"made {word}", self.dice.choice([0, 2]))

    def refuse(self, word):
        if hasattr(self.chat, "refuse_command"):
            self.chat.refuse_command(f"rm {word}")

    def propose(self, word):
        if hasattr(self.chat, "propose"):
            self.chat.propose(f"1. Pack {word}", approved=self.dice.random() < APPROVAL_CHANCE)

    def send_off(self, word):
        if hasattr(self.chat, "send_off") and self.dice.random() < SEND_OFF_CHANCE:
            self.helpers.append(self.chat.send_off(f"Look into {word}"))

    def help(self, word):
        """Have a sub-agent edit a file, if one is at work."""
        if self.helpers:
            self.dice.choice(self.helpers).edit(f"helped-{word}md")

    def hear_back(self, word):
        if self.helpers:
            self.chat.hear_back(self.helpers.pop(0), f"Found {word}")

    def rewind(self, word):
        """Take the chat back a few turns, now and then, and go on from there."""
        if self.marks and self.dice.random() < REWIND_CHANCE:
            place = max(len(self.marks) - self.dice.choice(TURNS_REWOUND), 0)
            self.chat.rewind(self.marks[place])
            del self.marks[place:]
            getattr(self, self.dice.choice(self.AFTER_REWIND))(word)


class ClaudePlayer(Player):
    """Adds the steps that only Claude Code records, such as tasks and queued messages."""

    STEPS = f"""{Player.STEPS} add_task add_task finish_task start_server end_server queue absorb
        send_queued deliver_late pause repeat_line slash_command command_output shell_input
        shell_output call answer_call"""
    AFTER_REWIND = ("ask", "ask", "shell_input")

    def __init__(self, chat, dice):
        super().__init__(chat, dice)
        self.results = []  # of the calls that have none yet
        self.queued = []

    def add_task(self, word):
        details = {"task": {"id": str(self.dice.randrange(TASK_IDS))}}
        self.chat.use("TaskCreate", {"subject": word}, "Created", details)

    def finish_task(self, word):
        """Complete all the tasks but one."""
        numbers = [str(number) for number in range(TASK_IDS)]
        for number in self.dice.sample(numbers, TASK_IDS - 1):
            self.chat.use("TaskUpdate", {"taskId": number, "status": "completed"}, "Updated")

    def start_server(self, word):
        details = {"backgroundTaskId": f"b{self.dice.randrange(SERVER_IDS)}"}
        self.chat.use("Bash", {"command": f"serve {word}"}, "Started", details)

    def end_server(self, word):
        server = self.dice.randrange(SERVER_IDS)
        task = f"<task-id>b{server}</task-id><summary>exit code 3</summary>"
        self.chat.inject(f"<task-notification>{task}</task-notification>")

    def queue(self, word):
        self.queued.append(f"And {word}")
        self.chat.queue("enqueue", self.queued[-1])

    def absorb(self, word):
        """Empty the queue without a prompt, as when a running turn takes its messages in."""
        self.chat.queue("remove")
        self.queued.clear()

    def deliver_late(self, word):
        self.chat.deliver(f"And {self.earlier_word()}")

    def pause(self, word):
        self.chat.clock.now += PAUSE_SECONDS

    def send_queued(self, word):
        if self.queued:
            self.chat.ask("\n".join(self.queued))
            self.queued.clear()

    def repeat_line(self, word):
        """Append one of the file's lines again."""
        path = self.chat.chat.path
        lines = path.read_bytes().splitlines(keepends=True)
        write(path, b"".join([*lines, self.dice.choice(lines)]))

    def slash_command(self, word):
        tags = "<command-name>/cost</command-name><command-message>cost</command-message>"
        self.chat.inject(f"{tags}<command-args>{word}</command-args>")

    def command_output(self, word):
        self.chat.inject(f"<local-command-stdout>{word}</local-command-stdout>")

    def shell_input(self, word):
        self.chat.inject(f"<bash-input>make {word}</bash-input>")

    def shell_output(self, word):
        self.chat.inject(f"<bash-stdout>{word}</bash-stdout>")

    def call(self, word):
        """Record a tool's call, and keep its result for `answer_call`."""
        call, result = self.chat.chat.tool("Bash", {"command": f"slow {word}"}, word, {})
        self.chat.chat.leaf = call["uuid"]
        self.chat.add(call)
        self.results.append(result)

    def answer_call(self, word):
        if self.results:
            self.chat.inject(self.results.pop()["message"]["content"])


class CodexPlayer(Player):
    """Adds the steps that only Codex records: goals, repeated reports and polled commands."""

    STEPS = f"{Player.STEPS} set_goal repeat_report start_server poll_server"

    def set_goal(self, word):
        self.chat.set_goal(self.dice.choice(["Reach Kyoto", "Reach Nara"]))

    def repeat_report(self, word):
        self.chat.notify(self.chat, self.dice.choice(["Found a hotel", "Found a train"]))

    def start_server(self, word):
        server = self.dice.randrange(SERVER_IDS)
        output = f"Process running with session ID {server}\nOutput:\nListening"
        self.chat.use("exec_command", {"cmd": f"serve {word}"}, output)

    def poll_server(self, word):
        heading = self.dice.choice(["Process exited with code 1", "Process running"])
        given = {"session_id": self.dice.randrange(SERVER_IDS)}
        self.chat.use("write_stdin", given, f"{heading}\nOutput:\n{word}")


class CursorPlayer(Player):
    """Adds Cursor's merging of to-dos, and holds back sub-agents until late in the chat."""

    STEPS = f"{Player.STEPS} merge_to_do merge_to_do"

    def send_off(self, word):
        if len(self.words) > STEPS:  # as a chat with sub-agents is always read afresh
            super().send_off(word)

    def merge_to_do(self, word):
        to_do = {"id": str(self.dice.randrange(TO_DO_IDS)), "content": word, "status": "pending"}
        self.chat.add(cursor_reply("", ("TodoWrite", {"merge": True, "todos": [to_do]})))


class GeminiPlayer(Player):
    """Adds the steps that only Gemini CLI records, such as writing a message again."""

    STEPS = f"{Player.STEPS} ask ask draft decide write_again rewind_by_line compress"

    def messages(self):
        return [record for record in self.chat.records if "id" in record]

    def append(self, record):
        self.chat.records.append(record)
        self.chat.save()

    def draft(self, word):
        self.chat.draft("write_file", content=f"1. Book {word}")

    def decide(self, word):
        self.chat.decide(approved=True)

    def write_again(self, word):
        """Append an earlier answer again, under the same id but with new words."""
        if answers := [one for one in self.messages() if one["type"] == "gemini"]:
            self.append(self.dice.choice(answers) | {"content": f"Now {word}"})

    def rewind_by_line(self, word):
        """Rewind to a recent message of any kind, but never to the first."""
        if later := self.messages()[1:]:
            message = self.dice.choice(later[-RECENT_MESSAGES:])
            self.append({"$rewindTo": message["id"]})

    def compress(self, word):
        """Record a compaction."""
        self.chat.ask(f"The chat so far: {word}")
        self.chat.say("Got it. Thanks for the additional context!")
        self.append({"$patch": {"removeIds": [new_id()], "at": iso(self.chat.clock.tick())}})


class PiPlayer(Player):
    """Also changes to another branch without a new prompt there."""

    AFTER_REWIND = ("ask", "ask", "sum_up_branch")

    def sum_up_branch(self, word):
        self.chat.add("branch_summary", summary=f"Saw to {word}")


PLAYERS = {
    "claude": ClaudePlayer,
    "codex": CodexPlayer,
    "cursor": CursorPlayer,
    "gemini": GeminiPlayer,
    "pi": PiPlayer,
}


class Trial:
    """One chat that changes, and is checked after each change."""

    def __init__(self, follower, player):
        self.follower = follower
        self.player = player
        self.dice = player.dice
        self.path = follower.path()

    def check(self):
        """Assert that reading on gives what reading afresh does."""
        for name, (read_on, afresh) in self.follower.readings().items():
            assert read_on == afresh, name

    def append(self):
        """Take a step. A read may come when only a part of it has been written."""
        before = self.path.read_bytes()
        self.player.step()
        after = self.path.read_bytes()
        has_grown = self.path.suffix == ".jsonl" and after.startswith(before) and after != before
        if has_grown and self.dice.random() < EARLY_READ_CHANCE:
            line_end = after.index(b"\n", len(before)) + 1
            cut = line_end - self.dice.choice(UNWRITTEN_BYTES)
            write(self.path, after[:cut])
            self.check()
            write(self.path, after)

    def replace(self):
        """Put another file in its place, as an editor or a program that syncs files does."""
        if self.path.suffix == ".jsonl":
            word = self.player.earlier_word().encode()
            content = self.path.read_bytes().replace(word, b"another " + word)
            write(self.path.with_suffix(".new"), content).replace(self.path)

    def overwrite(self):
        """Change a word within the same file, which keeps its size."""
        if self.path.suffix == ".jsonl":
            write(self.path, self.path.read_bytes().replace(b"word", b"ward"))


def play(agent, seed, project, state, monkeypatch):
    """Check one chat all along. Return how many of the reads went on from a bookmark."""
    dice = random.Random(f"{agent} {seed}")
    chat = PiScene(project) if agent == "pi" else scene(agent, project)
    family = agent.partition("-")[0]  # codex-legacy is played as codex is
    player = PLAYERS.get(family, Player)(chat, dice)
    with closing(inner.Follower(state, monkeypatch)) as follower:
        trial = Trial(follower, player)
        for _ in range(STEPS):
            for _ in range(dice.choice(STEPS_BETWEEN_READS)):
                trial.append()
            trial.check()
            if dice.random() < REPLACEMENT_CHANCE:
                trial.replace()
                trial.check()
        trial.overwrite()
        trial.check()
    return follower.read_on
