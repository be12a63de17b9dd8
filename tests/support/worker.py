"""The program behind a StandIn; standin.py says what each step does."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from .chats import FORMS
from .repos import write
from .samples import SAMPLES, relocate
from .streams import STREAMS

EXITS = {"limit": 1, "denied-thrice": 1, "gemini limit": 173}


def main(agent, folder):
    plan, args = json.loads(Path(folder, "plan.json").read_bytes()), sys.argv[1:]
    if args in (["--version"], ["-v"], ["-V"]):
        print(plan["version"])
    elif "--help" in args or "-h" in args:
        print(plan["help"])
    elif args == ["create-chat"]:
        print(uuid.uuid4())
    elif args[:1] == ["mcp"]:
        sys.exit("the stand-in has no mcp command")
    else:
        Worker(agent, Path(folder), args).work(plan["scripts"])


class Worker:
    def __init__(self, agent, folder, args):
        self.agent, self.folder, self.args, self.said, self.opened = agent, folder, args, [], False
        self.stdin = (
            "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode(errors="surrogateescape")
        )
        self.record = {
            "argv": args,
            "env": dict(os.environ),
            "cwd": os.getcwd(),
            "stdin": self.stdin,
        }
        self.record |= {"pid": os.getpid(), "ppid": os.getppid(), "ran": [], "grandchildren": []}
        self.path = folder / f"run-{self.claim('number'):04}.json"
        moved = self.option("-C", "--cd", "--dir", "--workspace")
        os.chdir(
            moved or (agent == "opencode" and os.environ.get("PWD")) or "."
        )  # OpenCode believes $PWD

    def claim(self, kind):
        """The lowest number that no other run has taken."""
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                (self.folder / f"{kind}-{number}").mkdir()
                return number

    def option(self, *names):
        words = [
            part
            for word in self.args
            for part in (word.split("=", 1) if word[:2] == "--" else [word])
        ]
        return next((value for name, value in zip(words, words[1:]) if name in names), None)

    def choose(self, scripts):
        for script in scripts:
            if script["when"] and script["when"] in self.stdin:
                return script
        ordered = [script for script in scripts if not script["when"]] or sys.exit(
            "no script matches this brief"
        )
        return ordered[min(self.claim("turn"), len(ordered) - 1)]

    def save(self):
        write(self.path.with_suffix(".new"), json.dumps(self.record)).replace(self.path)

    def work(self, scripts):
        script = self.choose(scripts)
        flags = (
            ("-s", "--session")
            if self.agent == "opencode"
            else ("--session-id", "--resume", "resume")
        )
        fresh = f"ses_{uuid.uuid4().hex[:26]}" if self.agent == "opencode" else str(uuid.uuid4())
        self.chat = self.record["chat"] = self.option(*flags) or script["chat"] or fresh
        self.stream = STREAMS[self.agent](self.chat, os.getcwd())
        self.save()
        for name, *arguments in script["steps"]:
            getattr(self, name)(*arguments)
        self.report(self.stream.closing(self.said))

    def report(self, events):
        for event in [*([] if self.opened else self.stream.opening()), *events]:
            self.emit(event)
        self.opened = True

    def emit(self, line):
        text = (
            line
            if isinstance(line, str)
            else json.dumps(line, ensure_ascii=False, separators=(",", ":"))
        )
        sys.stdout.buffer.write(text.encode(errors="backslashreplace") + b"\n")
        sys.stdout.buffer.flush()

    def stderr(self, text):
        os.write(2, text.rstrip("\n").encode() + b"\n")

    def say(self, text):
        self.said.append(text)
        self.report(self.stream.say(text))

    def command(self, line, output, code):
        self.report(self.stream.command(line, output, code))

    def run(self, line, bare):
        env = {name: os.environ[name] for name in ("HOME", "PATH")} if bare else None
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        done = subprocess.run(
            ["sh", "-c", line], env=env, encoding="utf-8", errors="replace", **pipes
        )
        self.record["ran"].append({"line": line, "output": done.stdout, "exit": done.returncode})
        self.save()
        self.command(line, done.stdout, done.returncode)

    def edit(self, path, text):
        if text is not None:
            write(path, text)
        self.report(self.stream.edit(os.path.abspath(path), text or ""))

    def replay(self, name):
        assert "{}" in self.stream.SAMPLE or name == "done", f"{self.agent} has no {name} sample"
        subfolder, _, name = name.rpartition("/")
        sample = SAMPLES / self.agent / subfolder / self.stream.SAMPLE.format(name)
        text = relocate(sample.read_bytes().decode(), Path.cwd())
        chat = re.search(f'"{self.stream.CHAT_KEY}":"([^"]+)"', text)[1]
        if (errors := sample.with_suffix(".stderr")).exists():
            self.stderr(relocate(errors.read_bytes().decode(), Path.cwd()))
        self.emit(text.replace(chat, self.chat).rstrip("\n"))
        sys.exit(EXITS.get(f"{self.agent} {name}", EXITS.get(name, 0)))

    def transcript(self, turns, ending):
        turns = [{"user": self.stdin} | turn for turn in turns]
        FORMS[self.agent](Path.cwd(), turns, ending, id=self.chat, at=time.time() - 1)

    def sleep(self, seconds):
        self.report([])
        time.sleep(seconds)

    def wait_for(self, path):
        self.report([])
        while not os.path.exists(path):
            time.sleep(0.02)

    def grandchild(self, detached):
        self.record["grandchildren"].append(
            subprocess.Popen(["sleep", "600"], start_new_session=detached).pid
        )
        self.save()

    def ignore_sigterm(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    write = staticmethod(write)
    exit = staticmethod(sys.exit)
