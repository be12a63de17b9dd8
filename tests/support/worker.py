"""The program behind a StandIn; standin.py says what each step does.

Every job starts it afresh, so a module that is slow to import is imported where it is used.
"""

import contextlib
import itertools
import json
import os
import re
import sys
import time

from .streams import STREAMS, new_uuid

# The exit code of a sample, by "AGENT NAME" or else by its name. Any other exits 0.
EXITS = {"limit": 1, "denied-thrice": 1, "gemini limit": 173, "pi limit": 0}
OPENCODES = ("opencode", "kilo")
POLL_SECONDS = 0.02
OPENCODE_ID_BYTES = 13
GRANDCHILD_SECONDS = 600


def main(agent, folder):
    """Act as an agent's program: answer a question about it, or follow a script of the plan."""
    with open(f"{folder}/plan.json", "rb") as file:
        plan = json.load(file)
    args = sys.argv[1:]
    if args in (["--version"], ["-v"], ["-V"]):
        print(plan["version"])
    elif "--help" in args or "-h" in args:
        print(plan["help"])
    elif args == ["create-chat"]:
        print(new_uuid())
    elif args[:1] == ["mcp"]:
        sys.exit("the stand-in has no mcp command")
    else:
        Worker(agent, folder, args).work(plan["scripts"])


def write(path, text):
    """Write a text as it is, making folders."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(text.encode())


class Worker:
    """One run of a stand-in. Each kind of step is the method of that name."""

    def __init__(self, agent, folder, args):
        self.agent = agent
        self.folder = folder
        self.args = args
        self.said = []
        self.opened = False
        self.stdin = ""
        if not sys.stdin.isatty():
            self.stdin = sys.stdin.buffer.read().decode(errors="surrogateescape")
        self.record = {
            "argv": args,
            "env": dict(os.environ),
            "cwd": os.getcwd(),
            "stdin": self.stdin,
            "pid": os.getpid(),
            "ppid": os.getppid(),
            "ran": [],
            "grandchildren": [],
        }
        self.path = f"{folder}/run-{self.claim('number'):04}.json"
        moved = self.option("-C", "--cd", "--dir", "--workspace")
        if not moved and agent in OPENCODES:  # OpenCode believes $PWD
            moved = os.environ.get("PWD")
        os.chdir(moved or ".")

    def claim(self, kind):
        """Take the lowest number of this kind that no other run has taken, and return it."""
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{self.folder}/{kind}-{number}")
                return number

    def option(self, *names):
        """Return the value of the first of these options on the command line, or None."""
        words = []
        for word in self.args:
            if word.startswith("--"):
                words += word.split("=", 1)
            else:
                words.append(word)
        for name, value in zip(words, words[1:]):
            if name in names:
                return value
        return None

    def choose(self, scripts):
        """Return the script whose `when` is in the brief, or else the next one in order."""
        own_part = re.sub(r"(?m)^- j_\w+ \(.*", "", self.stdin)  # without the other jobs' tasks
        for script in scripts:
            if script["when"] and script["when"] in own_part:
                return script
        ordered = [script for script in scripts if not script["when"]]
        if not ordered:
            sys.exit("no script matches this brief")
        turn = self.claim("turn")
        return ordered[turn] if turn < len(ordered) else ordered[-1]

    def save(self):
        """Write what this run has recorded, so that a reader never sees half of it."""
        draft = f"{self.path}.new"
        write(draft, json.dumps(self.record))
        os.replace(draft, self.path)

    def work(self, scripts):
        """Follow one of the scripts, and close the stream."""
        script = self.choose(scripts)
        if self.agent in OPENCODES:
            flags = ("-s", "--session")
            fresh = f"ses_{os.urandom(OPENCODE_ID_BYTES).hex()}"
        else:
            flags = ("--session-id", "--resume", "resume")
            fresh = new_uuid()
        self.chat = self.option(*flags) or script["chat"] or fresh
        self.record["chat"] = self.chat
        self.stream = STREAMS[self.agent](self.chat, os.getcwd())
        self.save()
        for name, *arguments in script["steps"]:
            getattr(self, name)(*arguments)
        self.report(self.stream.closing(self.said))

    def report(self, events):
        """Print events, after the stream's opening if that is still to come."""
        if not self.opened:
            events = [*self.stream.opening(), *events]
        for event in events:
            self.emit(event)
        self.opened = True

    def emit(self, line):
        if not isinstance(line, str):
            line = json.dumps(line, ensure_ascii=False, separators=(",", ":"))
        sys.stdout.buffer.write(line.encode(errors="backslashreplace") + b"\n")
        sys.stdout.buffer.flush()

    def stderr(self, text):
        os.write(2, text.rstrip("\n").encode() + b"\n")

    def say(self, text):
        self.said.append(text)
        self.report(self.stream.say(text))

    def command(self, line, output, code):
        self.report(self.stream.command(line, output, code))

    def run(self, line, bare):
        """Run a shell line, record how it went, and report it."""
        import subprocess

        env = {name: os.environ[name] for name in ("HOME", "PATH")} if bare else None
        done = subprocess.run(
            ["sh", "-c", line],
            env=env,
            encoding="utf-8",
            errors="replace",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.record["ran"].append({"line": line, "output": done.stdout, "exit": done.returncode})
        self.save()
        self.command(line, done.stdout, done.returncode)

    def edit(self, path, text):
        if text is not None:
            write(path, text)
        self.report(self.stream.edit(os.path.abspath(path), text or ""))

    def replay(self, name):
        """Print a sample as if it were of this chat and folder, and exit as its agent did."""
        from .samples import SAMPLES, relocate

        assert "{}" in self.stream.SAMPLE or name == "done", f"{self.agent} has no {name} sample"
        subfolder, _, name = name.rpartition("/")
        sample = SAMPLES / self.agent / subfolder / self.stream.SAMPLE.format(name)
        text = relocate(sample.read_bytes().decode(), os.getcwd())
        chat = re.search(f'"{self.stream.CHAT_KEY}":"([^"]+)"', text)[1]
        errors = sample.with_suffix(".stderr")
        if errors.exists():
            self.stderr(relocate(errors.read_bytes().decode(), os.getcwd()))
        self.emit(text.replace(chat, self.chat).rstrip("\n"))
        sys.exit(EXITS.get(f"{self.agent} {name}", EXITS.get(name, 0)))

    def transcript(self, turns, ending):
        from .chats import FORMS

        turns = [{"user": self.stdin} | turn for turn in turns]
        FORMS[self.agent](os.getcwd(), turns, ending, id=self.chat, at=time.time() - 1)

    def sleep(self, seconds):
        self.report([])
        time.sleep(seconds)

    def wait_for(self, path):
        self.report([])
        while not os.path.exists(path):
            time.sleep(POLL_SECONDS)

    def grandchild(self, detached):
        import subprocess

        sleeper = subprocess.Popen(["sleep", str(GRANDCHILD_SECONDS)], start_new_session=detached)
        self.record["grandchildren"].append(sleeper.pid)
        self.save()

    def ignore_sigterm(self):
        import signal

        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    write = staticmethod(write)
    exit = staticmethod(sys.exit)
