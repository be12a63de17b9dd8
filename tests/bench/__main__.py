"""Run acm's benchmarks.

python -m bench [PART…] [--clones FOLDER] [--labels FILE] [--locomo FILE] [--scale N]
"""

import argparse

from support.sandbox import TESTS

from . import contradictions, growth, handoff, hostile, real_chats, redaction, search, speed
from .place import DATA

# Each part has a `main(options)`. The first line of its docstring is printed as its heading.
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
DEFAULT_LABELS = DATA / "real_chats.json"
DEFAULT_LOCOMO = TESTS.parent.parent / "shared/recall/locomo-dev.json"


def parse_options():
    """Return the command line's options, or exit if it names a part that does not exist."""
    parser = argparse.ArgumentParser(
        prog="python -m bench", description="Measure acm. With no part named, all run."
    )
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parser.add_argument(
        "--clones", help="a folder of clones of the repositories that hold the real chats"
    )
    parser.add_argument(
        "--labels", default=DEFAULT_LABELS, help="the real chats' facts and questions"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiply the speed corpus")
    parser.add_argument("--locomo", default=DEFAULT_LOCOMO, help="search's data")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    return options


def main():
    options = parse_options()
    names = options.parts or list(PARTS)
    for name in names:
        part = PARTS[name]
        heading = part.__doc__.splitlines()[0]
        print(f"\n== {heading}", flush=True)
        part.main(options)


main()
