"""Many servers mix every operation on one store, while some of them are killed."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .chats import ClaudeChat, CodexChat
from .faults import assert_sound, query
from .sandbox import until

PATHS = ("a.py", "b.py", "src", "src/c.py")


def overlap(one, other):
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


class Chaos:
    """Keeps the account of what was acknowledged. Each player draws its moves from its own seeded generator."""

    def __init__(self, acm, connect, state, seed):
        self.acm, self.connect, self.state, self.seed = acm, connect, state, seed
        self.chats = [
            form(acm.cwd, [{"user": "Book the ferry"}]) for form in (ClaudeChat, CodexChat)
        ]
        self.notes, self.records, self.jobs, self.corrections = {}, [], [], []
        self.holders, self.granted, self.refused, self.kills = {}, 0, 0, 0
        self.lock = threading.Lock()

    def play(self, players, moves):
        with ThreadPoolExecutor(players) as pool:
            list(pool.map(self.player, range(players), [moves] * players))

    def player(self, number, count):
        rng, server = random.Random(f"{self.seed} {number}"), None
        moves = [self.note, self.correct, self.hold] * 3 + [
            self.mark,
            self.record,
            self.look,
            self.resume,
            self.upkeep,
        ]
        for turn in range(count):
            server = server or self.connect(rng.choice(["claude", "codex", "copilot"]))
            move = self.delegate if (number, turn % 10) == (0, 0) else rng.choice(moves)
            doomed = move != self.delegate and rng.random() < 0.1
            killer = threading.Timer(rng.random() * 0.1, self.kill, [server])
            if doomed:
                killer.start()
            try:
                move(server, rng, f"w{number}x{turn}")
            except (EOFError, BrokenPipeError):
                assert doomed, server.stderr
            if doomed:
                killer.join()
                self.let_go(server)
                server = None
        if server:
            self.let_go(server)
            assert (server.close(60), server.stderr) == (0, "")

    def kill(self, server):
        with self.lock:
            self.holders[server], self.kills = (
                None,
                self.kills + 1,
            )  # an answer still on its way is then void
        server.process.kill()
        server.process.wait()

    def let_go(self, server):
        with self.lock:
            self.holders[server] = self.holders.get(server, ()) and ()

    def note(self, server, rng, word):
        self.notes[
            server.call("note_add", text=f"Berth {word}", tier=rng.choice(["short", "long"]))["id"]
        ] = word

    def correct(self, server, rng, word):
        old = rng.choice(list(self.notes)[-3:] or [""])
        answer = server.attempt("note_add", text=f"Berth {word}", supersedes=old)
        assert answer.get("error") in (None, "conflict"), answer
        if "id" in answer:
            self.notes[answer["id"]] = word
            self.corrections += [(old, answer["id"])] * bool(old)

    def mark(self, server, rng, word):
        for note in list(self.notes)[-1:]:
            server.call("note_mark", id=note, as_=rng.choice(["useful", "unhelpful"]))

    def record(self, server, rng, word):
        self.records.append(
            server.call("record", action_type="test", summary=word, outcome="Passed")["id"]
        )

    def hold(self, server, rng, word):
        """A hold is on the books from after it was granted until before it is given up, or its server killed."""
        path = rng.choice(PATHS)
        answer = server.call("context", hold=[path], full=True)
        shown = [(hold["path"], hold["chat"]) for hold in answer.get("held", ())]
        assert not any(overlap(a, b) and x != y for a, x in shown for b, y in shown), shown
        with self.lock:
            if "busy" in answer:
                self.refused += 1
            elif self.holders.get(server, ()) is not None:
                others = [held for paths in self.holders.values() for held in paths or ()]
                assert not any(overlap(path, held) for held in others), (path, others)
                self.holders[server], self.granted = (path,), self.granted + 1
        server.call("note_search", query="berth", in_="notes")
        self.let_go(server)
        server.call("context", hold=[])

    def look(self, server, rng, word):
        with self.lock:
            rng.choice(self.chats).add([{"user": f"Cabin {word}"}])
        assert server.call("chats")["chats"]
        server.call("note_search", query=f"cabin {word}")
        for note, its_word in list(self.notes.items())[-1:]:
            assert server.call("read", id=note)["text"] == f"Berth {its_word}"

    def resume(self, server, rng, word):
        assert (
            server.call("resume", chat=rng.choice(self.chats).id)["messages"][0]["text"]
            == "Book the ferry"
        )

    def delegate(self, server, rng, word):
        (job,) = server.call(
            "delegate", summary=word, tasks=[{"to": "codex", "task": word}], seconds=0
        )["jobs"]
        self.jobs.append(job["id"])

    def upkeep(self, server, rng, word):
        process = self.acm.start(rng.choice(["index", "backup", "status", "notes", "log", "share"]))
        if rng.random() < 0.3:
            time.sleep(rng.random() * 0.5)
            process.kill()
        errors = process.communicate(timeout=120)[1]
        assert process.returncode in (0, -9), errors

    def check(self):
        memory = self.state / "memory.sqlite3"
        assert (
            min(self.kills, self.granted, len(self.notes), len(self.records), len(self.corrections))
            > 0
        )
        assert_sound(self.state)
        assert not list(self.state.glob("*corrupt*"))
        stored = {note["id"]: note for note in self.acm.json("notes", "--history")["notes"]}
        assert {id: stored[id]["text"] for id in self.notes} == {
            id: f"Berth {word}" for id, word in self.notes.items()
        }
        assert [
            (old, stored[old].get("replaced_by")) for old, _ in self.corrections
        ] == self.corrections
        assert set(self.records) <= set(query(memory, "SELECT id FROM records"))
        assert query(memory, "SELECT id FROM notes EXCEPT SELECT id FROM documents") == []
        successors = "SELECT successor FROM endings WHERE successor != ''"  # a retraction has none
        assert query(memory, f"{successors} EXCEPT SELECT id FROM notes") == []
        assert query(memory, "SELECT count(*) FROM projects") == [1]
        assert "held" not in self.acm.json("status")
        until(lambda: {self.acm.json("read", job)["state"] for job in self.jobs} == {"done"}, 60)
