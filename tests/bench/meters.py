"""Measure time and memory."""

import json
import os
import re
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

KILOBYTES_PER_MEGABYTE = 1024
PARSING_TRIES = 2


def timed(work, *arguments, **keywords):
    """Call a function, and return the seconds that it took."""
    start = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - start


def typical(measure, tries):
    """Call `measure` so many times, and return the median of what it returns."""
    return median(measure() for _ in range(tries))


@contextmanager
def on_one_core():
    """Keep this process, and those that it starts, on one core.

    Cores differ in speed, and two programs that start in turn may each keep to its own.
    """
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def peak_megabytes(process):
    """Return a process's peak resident size, or 0 once it has gone."""
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
    except OSError:
        return 0
    found = re.search(r"VmHWM:\s*(\d+)", status)  # VmHWM:    27648 kB
    if not found:  # it has ended, and is yet to be waited for
        return 0
    return int(found[1]) / KILOBYTES_PER_MEGABYTE


def parse_all(chats):
    """Parse every line of some chats' transcripts as JSON, and keep nothing."""
    for chat in chats:
        with chat.path.open("rb") as file:
            for line in file:
                json.loads(line)


def time_to_parse(chats):
    """Return P for some chats: the fewest seconds in which `parse_all` gets through them."""
    return min(timed(parse_all, chats) for _ in range(PARSING_TRIES))
