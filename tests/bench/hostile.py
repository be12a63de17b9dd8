"""Hostile text: the time for 1 MB on one line, against ordinary text, and against a quarter of it.

Growth near 4 is linear; a quadratic pattern would show 16.
"""

from support import inner

from .meters import timed
from .prose import Writer

TEXT_CHARS = 1_000_000
SIZE_RATIO = 4  # of a whole text to the part that its growth is measured against
ORDINARY_WORDS = 250_000  # more than enough to fill a text
CLUE = "token "  # begins every text, and sets redaction to work

# A hostile text is one of these, over and over.
UNITS = (
    "a", " ", "aB", "a-", "a_", "a.", "1", "\\", '"', "=", "#", "/", "é", "連", "a\n", "? ",
    "<!--", "&#1", "token=", "token ", "password: '", "sk-", "eyJaaaaaaaaa.", "://", "://a:",
    "curl ", "Bearer ", "key ", "-----BEGIN PRIVATE KEY-----", "QUESTION", "token aA1", "SG.",
    "\r", "a\r", "1 fail", "| ",
)  # fmt: skip


def make_text(body):
    """Return the clue and then `body`, cut to TEXT_CHARS."""
    return (CLUE + body)[:TEXT_CHARS]


def report(name, function, ordinary_text):
    """Print the unit on which a function is slowest, how slow it is, and how its time grows."""
    ordinary_seconds = timed(function, ordinary_text)
    texts = {unit: make_text(unit * TEXT_CHARS) for unit in UNITS}
    times = [(timed(function, text), unit) for unit, text in texts.items()]
    worst_seconds, worst_unit = max(times)
    shorter_text = texts[worst_unit][: TEXT_CHARS // SIZE_RATIO]
    growth = worst_seconds / timed(function, shorter_text)
    slowdown = worst_seconds / ordinary_seconds
    print(
        f"{name:14} worst: {worst_unit!r:32} {slowdown:6.1f} x ordinary text, growth {growth:.1f}",
        flush=True,
    )


def main(_options):
    ordinary_text = make_text(Writer().text(ORDINARY_WORDS))
    for name, function in inner.text_functions().items():
        report(name, function, ordinary_text)
