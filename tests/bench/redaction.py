"""Redaction: the share of made-up secrets that get through, and of ordinary source lines changed.

Each model-written form is filled with five seeded values. One gets through if any eight characters
of it in a row are left. The ordinary lines are those of this Python's own library that mention a
token, a key or a password.
"""

import random
import re
import string
import sysconfig
import uuid
from pathlib import Path

from support import inner

from .place import read_data_set

SETS = ("secret_forms_dev", "secret_forms_heldout")
VALUES_PER_FORM = 5
TELLING_CHARS = 8  # a secret has got through if so many of its characters in a row are left

UUID_BITS = 128
MIXED = string.ascii_letters + string.digits
ALPHABETS = {
    "mixed": MIXED,
    "hex": "0123456789abcdef",
    "base64": MIXED + "+/",
    "upper": string.ascii_uppercase + string.digits,
    "symbols": MIXED + "!#$%&*",
}

# A password that a person would choose has one of each, as in Dragon99!
PASSWORD_WORDS = (
    "Summer", "Harbour", "Dragon", "Welcome", "Sunshine",
    "Falcon", "Ferryman", "Tr0ubador", "BlueSky", "monkey",
)  # fmt: skip
PASSWORD_NUMBERS = ("2024", "99", "123", "7", "1987")
PASSWORD_ENDINGS = ("", "", "!", "#")


def make_up_secret(form, dice):
    """Return a secret of the kind that a form asks for."""
    kind = form["value"]
    if kind == "uuid":
        return str(uuid.UUID(int=dice.getrandbits(UUID_BITS), version=4))
    if kind == "human":
        word = dice.choice(PASSWORD_WORDS)
        number = dice.choice(PASSWORD_NUMBERS)
        ending = dice.choice(PASSWORD_ENDINGS)
        return word + number + ending
    return "".join(dice.choices(ALPHABETS[kind], k=form["length"]))


def gives_away(text, secret):
    """Return whether a text has a telling part of a secret, or the whole of a short one."""
    if len(secret) <= TELLING_CHARS:
        return secret in text
    last_start = len(secret) - TELLING_CHARS
    parts = [secret[start : start + TELLING_CHARS] for start in range(last_start + 1)]
    return any(part in text for part in parts)


def let_through(redact, name):
    """Return the texts in which a secret of a set got through, and how many were tried."""
    dice = random.Random(name)
    forms = read_data_set(name) * VALUES_PER_FORM
    missed = []
    for form in forms:
        secret = make_up_secret(form, dice)
        shown = redact(form["text"].replace("{secret}", secret))
        if gives_away(shown, secret):
            missed.append(shown)
    return missed, len(forms)


def ordinary_lines():
    """Yield the lines of this Python's own library that mention a token, a key or a password."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        if "site-packages" in path.parts:
            continue
        text = path.read_text(encoding="utf-8", errors="replace")
        for line in text.split("\n"):
            if re.search("token|key|password", line.lower()):
                yield line


def main(_options):
    for name in SETS:
        missed, tried = let_through(inner.redact, name)
        print(f"{name:22} {len(missed) / tried:6.1%} got through  {len(missed)} of {tried}")
    lines = list(ordinary_lines())
    changed = sum(inner.redact(line) != line for line in lines)
    share = changed / len(lines)
    print(f"{'ordinary lines':22} {share:6.2%} were changed {changed} of {len(lines):,}")
