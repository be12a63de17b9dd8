"""Erasing reaches every quotation, or names where it remains."""

import json
import random
import time

import pytest

from support.chats import ClaudeChat, CodexChat
from support.faults import holding, under
from support.repos import git, make_repo

DAY = 86400
FAST_CLOCK = "import time\nnow = time.time\ntime.time = lambda: now() + 10800\n"


def told_at_start(acm):
    payload = {"session_id": "new", "cwd": str(acm.cwd), "source": "startup"}
    return acm("hook", "start", "--harness", "claude", stdin=json.dumps(payload))


@pytest.fixture
def remember(project, connect):
    """Has a chat in which the user said some words save a note. Gives its server and the note's id."""

    def remember(words, text, folder=project, **options):
        chat = CodexChat(folder, [{"user": words, "assistant": "Saving that."}], **options)
        server = connect("codex", chat.id, cwd=folder)
        return server, server.call("note_add", text=text, tier="long")["id"]

    return remember


def test_a_corrected_fact_is_not_told_as_a_threads_name(acm, remember):
    server, note = remember("remember that the staging port is 4471", "Staging listens on port 4471.")
    server.call("note_add", text="Staging listens on port 5582.", supersedes=note)
    assert "4471" not in told_at_start(acm) + acm("context") + str(server.call("context", full=True))


def test_a_correction_leaves_a_name_that_does_not_repeat_it(acm, remember):
    server, note = remember("Build the ferry service", "Staging listens on port 4471.")
    server.call("note_add", text="Staging listens on port 5582.", supersedes=note)
    assert "Build the ferry service" in told_at_start(acm)


def test_a_forgotten_note_takes_its_words_out_of_another_notes_sources(acm, state, remember):
    server, note = remember("The locker word is pelican, and we use tabs", "Locker word: pelican.")
    other = server.call("note_add", text="Indent with tabs.")["id"]
    assert f"the chat {server.chat}" in acm.json("forget", note, "--yes")["still_in"]
    assert holding(state, "pelican") == []
    assert [source["text"] for source in server.call("read", id=other)["sources"]] == ["Saving that."]


def test_an_earlier_version_and_a_record_that_repeat_it_are_named(acm):
    old = acm.json("note", "The locker word is pelican")["id"]
    record = acm.json("record", "note", "Set the locker word", "It is pelican")["id"]
    acm("note", "The ferry has no locker")
    new = acm.json("note", "The locker word is still pelican", "--supersedes", old)["id"]
    assert acm.json("forget", new, "--yes")["still_in"] == [f"the note {old}", f"the record {record}"]


def test_a_thread_can_be_forgotten_and_its_notes_stay(acm, state, connect):
    server = connect("claude")
    thread = server.call("context", thread="The pelican merger")["thread"]["id"]
    server.call("note_add", text="Use tabs")
    acm("forget", thread, "--yes")
    assert holding(state, "pelican") == []
    assert "Use tabs" in acm("notes")


@pytest.mark.parametrize("setting", ["exclude", "keep_days"])
def test_a_setting_reaches_citations_and_names_and_a_restore_does_not_undo_it(acm, project, state, remember, setting):
    remember("The merger is called pelican.", "Prices are cents", at=time.time() - 40 * DAY)
    acm("index")
    backup = acm.json("backup")["path"]
    assert acm.json("config", setting, project if setting == "exclude" else 7)["still_in"] == [backup]
    acm("restore", backup)
    assert [path for path in holding(state, "pelican") if not path.startswith("backups/")] == []
    assert "Prices are cents" in acm("notes")


def test_an_excluded_repositorys_worktree_stays_excluded_once_it_is_removed(acm, project, tmp_path):
    acm("config", "exclude", project)
    git(project, "worktree", "add", "--quiet", tmp_path / "side")
    ClaudeChat(tmp_path / "side", [{"user": "the ocelot terms"}])
    told_at_start(acm.using(cwd=tmp_path / "side"))
    git(project, "worktree", "remove", tmp_path / "side")
    assert "hits" not in acm.json("search", "ocelot", "--all")


def test_an_exclusion_reaches_chats_from_before_the_folder_was_renamed(acm, project, state, tmp_path):
    ClaudeChat(project, [{"user": "the ocelot terms"}])
    acm("index")
    renamed = acm.using(cwd=project.rename(tmp_path / "renamed"))
    renamed("config", "exclude", ".")
    assert "hits" not in renamed.json("search", "ocelot")
    assert holding(state, "ocelot") == []


def test_a_note_that_repeats_only_the_code_is_named(acm):
    other = acm.json("note", "Sam has 48151623")["id"]
    note = acm.json("note", "For the storage room at the north office, staff use the PIN 48151623")["id"]
    assert acm.json("forget", note, "--yes")["still_in"] == [f"the note {other}"]


@pytest.mark.parametrize("value", ["{0},{0}", "{0}*"], ids=["comma", "wildcard"])
def test_an_exclusion_that_matches_nothing_is_reported(acm, project, value):
    assert "there is no folder" in acm("config", "exclude", value.format(project))


def test_a_project_forgotten_on_a_fast_clock_keeps_what_is_written_afterwards(acm, tmp_path):
    under(acm, FAST_CLOCK)("forget", "project", "--yes")
    acm("note", "Written afterwards")
    other = acm.using(cwd=make_repo(tmp_path / "other"))
    other("forget", other.json("note", "Unrelated")["id"], "--yes")
    acm("restore", acm.json("backup")["path"])
    assert "Written afterwards" in acm("notes")


def test_a_project_forgotten_on_a_slow_clock_is_gone_all_the_same(acm, state):
    acm("note", "The pelican deal")
    under(acm, FAST_CLOCK.replace("+", "-"))("forget", "project", "--yes")
    assert holding(state, "pelican") == []


class Fact:
    """A word that the user said in a chat of its own, and that a note repeats."""

    def __init__(self, acm, remember, number):
        self.acm, self.word = acm, f"quokka{number}x"
        said = f"Remember that the word for gate{number} is {self.word}"
        self.server, self.note = remember(said, f"gate{number}: {self.word}", acm.cwd)
        self.server.call("note_add", text=f"Lamp{number} is lit")  # it cites the same words
        self.state = "holds"

    def correct(self):
        self.server.call("note_add", text="That gate is open", supersedes=self.note)
        self.state = "corrected"

    def forget(self):
        """Forget the note, and then whatever acm names."""
        for place in self.acm.json("forget", self.note, "--yes").get("still_in", ()):
            if place.startswith("the "):
                self.acm.run("forget", place.split()[-1], "--yes", code=None)
        self.state = "erased"

    def exclude(self):
        self.acm("forget", self.note, "--yes")
        (setting,) = self.acm.json("config", "exclude")["settings"]
        self.acm("config", "exclude", self.acm.cwd, *filter(None, setting["value"].split(", ")))
        self.state = "erased"

    def forget_chat_first(self):
        assert f"the note {self.note}" in self.acm.json("forget", self.server.chat, "--yes")["still_in"]
        self.forget()


@pytest.mark.parametrize("seed", range(3))
def test_random_erasures_leave_the_words_nowhere_but_in_named_files(acm, state, remember, tmp_path, seed):
    rng = random.Random(seed)
    projects = [acm.using(cwd=make_repo(tmp_path / f"project{number}")) for number in range(5)]
    facts = [Fact(rng.choice(projects), remember, number) for number in range(5)]
    excluded = set()
    for fact in rng.sample(facts, len(facts)):
        rng.choice([lambda: acm("index", "--all"), lambda: acm("backup"), lambda: None])()
        moves = [fact.correct, fact.forget, fact.exclude, fact.forget_chat_first]
        move = rng.choice(moves[:3] if fact.acm.cwd in excluded else moves)
        move()
        if move == fact.exclude:
            excluded.add(fact.acm.cwd)
        told = told_at_start(fact.acm) + fact.acm("context", "--json") + str(fact.server.call("context", full=True))
        assert fact.word not in told, (move, told)
        if fact.state == "erased":
            assert "hits" not in acm.json("search", fact.word, "--all"), move
            remaining = {str(state / path) for path in holding(state, fact.word)}
            assert all("/backups/" in path for path in remaining), (move, remaining)
