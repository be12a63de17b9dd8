"""The table that the speed benchmark prints, in the units F and P that speed.py defines."""

import subprocess
import venv

from .meters import on_one_core, timed, typical

FLOOR_SCRIPT = "import json, sqlite3, argparse"
FLOOR_TRIES = 31
MILLISECONDS_PER_SECOND = 1000


class Table:
    """Measures F, and prints times as multiples of it or of P.

    `python` is the interpreter of an empty virtual environment, and `floor` is F in seconds.
    """

    def __init__(self, venv_folder):
        venv.create(venv_folder, symlinks=True)
        self.python = venv_folder / "bin/python"
        self.floor = typical(self.floor_now, FLOOR_TRIES)
        print(f"F = {self.floor * MILLISECONDS_PER_SECOND:.1f} ms")

    def floor_now(self):
        """Return the seconds of one try at F."""
        return timed(subprocess.run, [self.python, "-c", FLOOR_SCRIPT], check=True)

    def paired(self, measure, tries):
        """Return a typical time, with F taken again beside each try: a machine's speed drifts.

        `measure` makes one try, and returns its seconds.
        """

        def ratio_to_floor():
            seconds = measure()
            return seconds / self.floor_now()

        with on_one_core():
            return self.floor * typical(ratio_to_floor, tries)

    def row(self, work, seconds, *, target=None, megabytes=0, parsing=0):
        """Print a time and its target: in P if `parsing` gives P's seconds, and otherwise in F."""
        if parsing:
            ratio = seconds / parsing
            unit = "P"
        else:
            ratio = seconds / self.floor
            unit = "F"
        memory = f"{megabytes:3.0f} MB" if megabytes else ""
        goal = f"target {target} {unit}" if target else ""
        line = f"{work:52} {ratio:6.2f} {unit}  {memory:6}  {goal:14}"
        if target and ratio > target:
            line += " missed"
        print(line.rstrip(), flush=True)
