"""Redaction: the share of made-up secrets that get through, and of ordinary source lines changed.

Each model-written form is filled with five seeded values. One gets through if any eight characters
of it in a row are left. The ordinary lines are those of this Python's own library that mention a
token, a key or a password.
"""

import json
import random
import re
import string
import sysconfig
import uuid
from pathlib import Path

from support import inner

from .place import DATA

MIXED = string.ascii_letters + string.digits
ALPHABETS = {
    "mixed": MIXED,
    "hex": "0123456789abcdef",
    "base64": MIXED + "+/",
    "upper": string.ascii_uppercase + string.digits,
    "symbols": MIXED + "!#$%&*",
}
WORDS = [
    "Summer",
    "Harbour",
    "Dragon",
    "Welcome",
    "Sunshine",
    "Falcon",
    "Ferryman",
    "Tr0ubador",
    "BlueSky",
    "monkey",
]


def made_up(form, rng):
    if form["value"] == "uuid":
        return str(uuid.UUID(int=rng.getrandbits(128), version=4))
    if form["value"] == "human":
        return (
            rng.choice(WORDS)
            + rng.choice(["2024", "99", "123", "7", "1987"])
            + rng.choice(["", "", "!", "#"])
        )
    return "".join(rng.choices(ALPHABETS[form["value"]], k=form["length"]))


def let_through(redact, name):
    """The texts in which a secret got through, and how many were tried."""
    rng = random.Random(name)
    forms = json.loads((DATA / f"{name}.json").read_text(encoding="utf-8"))
    missed = []
    for form in forms * 5:
        secret = made_up(form, rng)
        shown = redact(form["text"].replace("{secret}", secret))
        if any(secret[start : start + 8] in shown for start in range(max(len(secret) - 7, 1))):
            missed.append(shown)
    return missed, len(forms) * 5


def ordinary_lines():
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        if "site-packages" not in path.parts:
            text = path.read_text(encoding="utf-8", errors="replace")
            yield from (
                line for line in text.split("\n") if re.search("token|key|password", line.lower())
            )


def main(_):
    redact = inner.redact
    for name in ("secret_forms_dev", "secret_forms_heldout"):
        missed, tried = let_through(redact, name)
        print(f"{name:22} {len(missed) / tried:6.1%} got through  {len(missed)} of {tried}")
    lines = list(ordinary_lines())
    changed = sum(redact(line) != line for line in lines)
    print(
        f"{'ordinary lines':22} {changed / len(lines):6.2%} were changed"
        f" {changed} of {len(lines):,}"
    )
