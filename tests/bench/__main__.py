"""acm's benchmarks: python -m bench [handoff] [search] [check] [speed] [hostile] [--scale N] [--locomo FILE]"""

import argparse

from support.sandbox import TESTS

from . import contradictions, handoff, hostile, search, speed

PARTS = {"handoff": handoff, "search": search, "check": contradictions, "speed": speed, "hostile": hostile}

parser = argparse.ArgumentParser(prog="python -m bench", description="Measure acm. With no part named, all run.")
parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
parser.add_argument("--scale", type=int, default=1, help="multiply the speed corpus")
parser.add_argument("--locomo", default=TESTS.parent.parent / "shared/recall/locomo-dev.json", help="search's data")
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown)}")
for name in options.parts or PARTS:
    print(f"\n== {PARTS[name].__doc__.splitlines()[0]}", flush=True)
    PARTS[name].main(options)
