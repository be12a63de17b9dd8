"""Run acm's benchmarks.

python -m bench [PART…] [--clones FOLDER] [--labels FILE] [--locomo FILE] [--scale N]
"""

import argparse

from support.sandbox import TESTS

from . import contradictions, growth, handoff, hostile, real_chats, redaction, search, speed
from .place import DATA

PARTS = {
    "real": real_chats,
    "handoff": handoff,
    "search": search,
    "check": contradictions,
    "secrets": redaction,
    "speed": speed,
    "growth": growth,
    "hostile": hostile,
}

parser = argparse.ArgumentParser(
    prog="python -m bench", description="Measure acm. With no part named, all run."
)
parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
parser.add_argument(
    "--clones", help="a folder of clones of the repositories that hold the real chats"
)
parser.add_argument(
    "--labels", default=DATA / "real_chats.json", help="the real chats' facts and questions"
)
parser.add_argument("--scale", type=int, default=1, help="multiply the speed corpus")
parser.add_argument(
    "--locomo", default=TESTS.parent.parent / "shared/recall/locomo-dev.json", help="search's data"
)
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown)}")
for name in options.parts or PARTS:
    print(f"\n== {PARTS[name].__doc__.splitlines()[0]}", flush=True)
    PARTS[name].main(options)
