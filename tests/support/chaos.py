"""Many servers mix every operation on one store, while some of them are killed."""

import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .chats import ClaudeChat, CodexChat
from .faults import assert_sound, query
from .sandbox import until

PATHS = ("a.py", "b.py", "src", "src/c.py")
KILL_CHANCE = 0.1  # that a server is killed during a move
KILL_WITHIN_SECONDS = 0.1
COMMAND_KILL_CHANCE = 0.3
COMMAND_KILL_WITHIN_SECONDS = 0.5
TURNS_PER_JOB = 10
FREQUENT_WEIGHT = 3  # how many times as often a frequent move comes as a rare one
RECENT_NOTES = 3  # of which one is corrected


def overlap(one, other):
    """Return whether two paths are the same, or one is inside the other."""
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


class Chaos:
    """A game of random moves, with an account of all that acm acknowledged.

    Each player draws its moves from its own seeded generator. A move takes the player's server,
    that generator and a word that no other move has.
    """

    def __init__(self, acm, connect, state, seed):
        self.acm = acm
        self.connect = connect
        self.state = state
        self.seed = seed
        turns = [{"user": "Book the ferry"}]
        self.chats = [ClaudeChat(acm.cwd, turns), CodexChat(acm.cwd, turns)]
        self.notes = {}  # id: word
        self.records = []
        self.jobs = []
        self.corrections = []  # (old id, new id)
        self.holders = {}  # server: the paths that it holds, or None once it is killed
        self.granted = 0
        self.refused = 0
        self.kills = 0
        self.lock = threading.Lock()

    def play(self, players, moves):
        """Let `players` threads make `moves` moves each, all at once."""
        with ThreadPoolExecutor(players) as pool:
            list(pool.map(self.player, range(players), [moves] * players))

    def player(self, number, count):
        """Make `count` moves, with a new server after each kill. Only player 0 delegates."""
        rng = random.Random(f"{self.seed} {number}")
        server = None
        frequent = [self.note, self.correct, self.hold]
        rare = [self.mark, self.record, self.look, self.resume, self.upkeep]
        moves = frequent * FREQUENT_WEIGHT + rare
        for turn in range(count):
            if not server:
                server = self.connect(rng.choice(["claude", "codex", "copilot"]))
            delegates = number == 0 and turn % TURNS_PER_JOB == 0
            move = self.delegate if delegates else rng.choice(moves)
            doomed = not delegates and rng.random() < KILL_CHANCE
            killer = threading.Timer(rng.random() * KILL_WITHIN_SECONDS, self.kill, [server])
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
            assert (server.close(timeout=60), server.stderr) == (0, "")

    def kill(self, server):
        """Strike a server's holds from the account, and then kill it."""
        with self.lock:
            self.holders[server] = None  # an answer still on its way is then void
            self.kills += 1
        server.process.kill()
        server.process.wait()

    def let_go(self, server):
        """Strike a server's holds from the account. A killed server stays marked as killed."""
        with self.lock:
            if not self.is_killed(server):
                self.holders[server] = ()

    def is_killed(self, server):
        return self.holders.get(server, ()) is None

    def note(self, server, rng, word):
        note = server.call("note_add", text=f"Berth {word}", tier=rng.choice(["short", "long"]))
        self.notes[note["id"]] = word

    def correct(self, server, rng, word):
        """Supersede one of the latest notes, which another player may have superseded first."""
        old = rng.choice(list(self.notes)[-RECENT_NOTES:] or [""])
        answer = server.attempt("note_add", text=f"Berth {word}", supersedes=old)
        assert answer.get("error") in (None, "conflict"), answer
        if "id" in answer:
            self.notes[answer["id"]] = word
            if old:
                self.corrections.append((old, answer["id"]))

    def mark(self, server, rng, word):
        """Mark the latest note, if there is one."""
        if self.notes:
            note = list(self.notes)[-1]
            server.call("note_mark", id=note, as_=rng.choice(["useful", "unhelpful"]))

    def record(self, server, rng, word):
        record = server.call("record", action_type="test", summary=word, outcome="Passed")
        self.records.append(record["id"])

    def hold(self, server, rng, word):
        """Hold a path for a moment, and check that nobody else holds any of it.

        The account has a hold from after it is granted until before it is given up, or before its
        server is killed.
        """
        path = rng.choice(PATHS)
        answer = server.call("context", hold=[path], full=True)
        shown = [(hold["path"], hold["chat"]) for hold in answer.get("held", ())]
        for (one, chat), (other, other_chat) in itertools.combinations(shown, 2):
            assert chat == other_chat or not overlap(one, other), shown
        with self.lock:
            if "busy" in answer:
                self.refused += 1
            elif not self.is_killed(server):
                others = []
                for paths in self.holders.values():
                    others += paths or ()
                assert not any(overlap(path, held) for held in others), (path, others)
                self.holders[server] = (path,)
                self.granted += 1
        server.call("note_search", query="berth", in_="notes")
        self.let_go(server)
        server.call("context", hold=[])

    def look(self, server, rng, word):
        """Add a turn to a chat, then list, search and read."""
        with self.lock:
            rng.choice(self.chats).add([{"user": f"Cabin {word}"}])
        assert server.call("chats")["chats"]
        server.call("note_search", query=f"cabin {word}")
        if self.notes:
            note, its_word = list(self.notes.items())[-1]
            assert server.call("read", id=note)["text"] == f"Berth {its_word}"

    def resume(self, server, rng, word):
        handoff = server.call("resume", chat=rng.choice(self.chats).id)
        assert handoff["messages"][0]["text"] == "Book the ferry"

    def delegate(self, server, rng, word):
        tasks = [{"to": "codex", "task": word}]
        (job,) = server.call("delegate", summary=word, tasks=tasks, seconds=0)["jobs"]
        self.jobs.append(job["id"])

    def upkeep(self, server, rng, word):
        """Run a command beside the servers, and sometimes kill it."""
        process = self.acm.start(rng.choice(["index", "backup", "status", "notes", "log", "share"]))
        if rng.random() < COMMAND_KILL_CHANCE:
            time.sleep(rng.random() * COMMAND_KILL_WITHIN_SECONDS)
            process.kill()
        _, errors = process.communicate(timeout=120)
        assert process.returncode in (0, -signal.SIGKILL), errors

    def check(self):
        """Assert that the store is sound and has all that was acknowledged."""
        memory = self.state / "memory.sqlite3"
        counts = self.kills, self.granted, len(self.notes), len(self.records), len(self.corrections)
        assert min(counts) > 0
        assert_sound(self.state)
        assert not list(self.state.glob("*corrupt*"))
        stored = {note["id"]: note for note in self.acm.json("notes", "--history")["notes"]}
        texts = {id: stored[id]["text"] for id in self.notes}
        assert texts == {id: f"Berth {word}" for id, word in self.notes.items()}
        replacements = [(old, stored[old].get("replaced_by")) for old, _ in self.corrections]
        assert replacements == self.corrections
        assert set(self.records) <= set(query(memory, "SELECT id FROM records"))
        assert query(memory, "SELECT id FROM notes EXCEPT SELECT id FROM documents") == []
        successors = "SELECT successor FROM endings WHERE successor != ''"  # a retraction has none
        assert query(memory, f"{successors} EXCEPT SELECT id FROM notes") == []
        assert query(memory, "SELECT count(*) FROM projects") == [1]
        assert "held" not in self.acm.json("status")
        until(lambda: self.job_states() == {"done"}, timeout=60)

    def job_states(self):
        return {self.acm.json("read", job)["state"] for job in self.jobs}
