"""The speed benchmark's rows for acm's work on the corpus: tool calls, and `acm index`."""

import json
import resource
import time
from functools import partial
from statistics import median

from support.sandbox import TESTS, throwaway_home

from . import corpus
from .meters import peak_megabytes, time_to_parse, timed
from .place import server

# Targets, in F
FIRST_CHATS_TARGET = 0.6
FIRST_CONTEXT_TARGET = 0.5
SEARCH_TARGET = 0.5

# Targets, in P
RESUME_TARGET = 2
INDEX_TARGET = 6
ONE_MORE_LINE_TARGET = 0.3

TRIES = 21
FEW_TRIES = 9  # where each takes long
LONG_TURN_TRIES = (20, 200)  # a row for each, from the same server
LAST_NOTES = 50  # the time of note_add is the median of so many
MEMORY_POLL_SECONDS = 0.05
IDLE_SECONDS = 0.5  # less than a model takes to make its first call
MEGABYTE = 1_000_000
QUERIES = {"a rare word": corpus.RARE_WORD, "common words": "invoice ledger"}


def megabytes_of(chats):
    """Return the size of some chats' transcripts together."""
    return sum(chat.path.stat().st_size for chat in chats) / MEGABYTE


def time_call(table, client, tool, **arguments):
    """Return the typical seconds of a call to a running server."""
    return table.paired(partial(timed, client.call, tool, **arguments), TRIES)


def time_first_call(table, acm, tool, is_cold=False, wait=0, tries=TRIES):
    """Return the typical seconds of a new server's first call, made after `wait` seconds.

    With `is_cold`, acm has not yet cached the folders of Codex's chats.
    """
    folders_cache = throwaway_home() / ".cache/acm/codex-folders.json"

    def measure():
        if is_cold:
            folders_cache.unlink(missing_ok=True)
        with server(acm) as client:
            time.sleep(wait)
            return timed(client.call, tool)

    return table.paired(measure, tries)


# Listing chats


def report_first_chats(table, acm):
    """Print the time of a server's first `chats`, before anything is indexed."""
    acm("status")
    seconds = time_first_call(table, acm, "chats", is_cold=True)
    table.row("chats, a server's first call, nothing indexed", seconds, target=FIRST_CHATS_TARGET)

    seconds = time_first_call(table, acm, "chats")
    table.row("the same, with Codex's folders cached", seconds)


def report_floor_of_chats(table, acm):
    """Print the time in which a prototype that does nothing else gives the same list."""
    with server(acm) as client:
        expected = client.call("chats")
    prototype = acm.using(script=TESTS / "bench/only_chats.py", env={"PYTHONPATH": TESTS})

    def measure():
        with server(prototype) as client:
            seconds = timed(client.call, "chats")
            assert json.loads(client.text) == expected
            return seconds

    table.row("that list, uncached, and nothing else", table.paired(measure, FEW_TRIES))


def report_with_codex_index(table, acm, chats):
    """Give Codex an index of its own, and print the times of a server's first calls."""
    corpus.write_codex_index(chats)
    seconds = time_first_call(table, acm, "chats")
    table.row("chats, a first call, with Codex's own index", seconds)

    seconds = time_first_call(table, acm, "context")
    table.row("context, likewise", seconds)


# Notes and context


def time_adding_notes(client, count):
    """Add so many notes, and return the typical seconds of the last ones."""
    times = []
    for number in range(count):
        text = f"Rule {number}: module m{number} keeps invariant v{number}"
        times.append(timed(client.call, "note_add", text=text, tier="long"))
    return median(times[-LAST_NOTES:])


def report_notes(table, acm, count):
    """Add so many notes, and print the times of `note_add` and then of `context`."""
    with server(acm) as client:
        adding = time_adding_notes(client, count)
        megabytes = peak_megabytes(client.process)
        table.row(f"note_add, with {count:,} notes", adding, megabytes=megabytes)

        in_full = time_call(table, client, "context", full=True)
        first = time_first_call(table, acm, "context")
        table.row("context, a server's first call, made at once", first)
        first = time_first_call(table, acm, "context", wait=IDLE_SECONDS)
        table.row("the same, after the server has been idle", first, target=FIRST_CONTEXT_TARGET)
        megabytes = peak_megabytes(client.process)
        table.row("context in full, a later call", in_full, megabytes=megabytes)

        nothing_new = time_call(table, client, "context")
        table.row("context, nothing new", nothing_new)


def report_beside_long_turn(table, acm):
    """Print the time of `chats` beside a long turn, and of `context` while that turn grows."""
    chat = corpus.write_long_turn(acm.cwd)
    seconds = time_first_call(table, acm, "chats", tries=FEW_TRIES)
    table.row(f"chats, a first call, beside a turn of {corpus.LONG_TURN_MEGABYTES} MB", seconds)

    work = f"context beside a growing turn of {corpus.LONG_TURN_MEGABYTES} MB"

    def time_after_a_step(client):
        chat.append(chat.run({"run": "make", "output": "ok"}))
        return timed(client.call, "context")

    with server(acm) as client:
        for tries in LONG_TURN_TRIES:
            seconds = table.paired(partial(time_after_a_step, client), tries)
            table.row(f"{work}, {tries} calls", seconds, megabytes=peak_megabytes(client.process))


# Reading whole chats


def report_resume(table, acm, chat):
    """Print the time to resume a chat, in a profile that has not yet read it."""
    acm = acm.using(flags=("--profile", "resuming"))
    with server(acm) as client:
        parsing = time_to_parse([chat])
        seconds = timed(client.call, "resume", chat=chat.id)
        table.row(
            f"resume of the {megabytes_of([chat]):,.0f} MB chat",
            seconds,
            target=RESUME_TARGET,
            megabytes=peak_megabytes(client.process),
            parsing=parsing,
        )
    acm("index")  # so that what resume has begun in the background does not slow the next row


def cpu_seconds_of_children():
    """Return the CPU time of all the child processes that have ended so far."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def index_everything(acm):
    """Run `acm index --all`, and return its CPU seconds and its peak megabytes."""
    before = cpu_seconds_of_children()
    megabytes = 0
    with acm.start("index", "--all") as process:
        while process.poll() is None:
            megabytes = max(megabytes, peak_megabytes(process))
            time.sleep(MEMORY_POLL_SECONDS)
    assert process.returncode == 0
    return cpu_seconds_of_children() - before, megabytes


def report_index(table, acm, chats):
    """Print the CPU time to index every chat."""
    parsing = time_to_parse(chats)
    seconds, megabytes = index_everything(acm)
    work = f"index of {len(chats):,} chats, {megabytes_of(chats):,.0f} MB (CPU time)"
    table.row(work, seconds, target=INDEX_TARGET, megabytes=megabytes, parsing=parsing)


# Search


def report_searches(table, acm, where=""):
    """Print the time of each of QUERIES. `where` ends the name of each row."""
    with server(acm) as client:
        for label, query in QUERIES.items():
            assert client.call("note_search", query=query)["hits"]
            seconds = time_call(table, client, "note_search", query=query)
            table.row(
                f"search for {label}{where}",
                seconds,
                target=SEARCH_TARGET,
                megabytes=peak_megabytes(client.process),
            )


def report_one_more_line(table, acm, chat):
    """Add a line to a chat that is indexed, and print the time of the search that finds it."""
    chat.add([{"user": "One more thing, about the okapi."}], "unfinished")
    with server(acm) as client:
        seconds = timed(client.call, "note_search", query="okapi")
        assert "about the okapi" in client.text
        table.row(
            "search after one more line in the large chat",
            seconds,
            target=ONE_MORE_LINE_TARGET,
            megabytes=peak_megabytes(client.process),
            parsing=time_to_parse([chat]),
        )
