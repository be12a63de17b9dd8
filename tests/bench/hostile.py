"""Hostile text: the time for 1 MB on one line, against ordinary text, and against a quarter of it.

Growth near 4 is linear; a quadratic pattern would show 16.
"""

from support import inner

from . import corpus
from .speed import timed

UNITS = (
    *(
        "a",
        " ",
        "aB",
        "a-",
        "a_",
        "a.",
        "1",
        "\\",
        '"',
        "=",
        "#",
        "/",
        "é",
        "連",
        "a\n",
        "? ",
        "<!--",
        "&#1",
    ),
    *(
        "token=",
        "token ",
        "password: '",
        "sk-",
        "eyJaaaaaaaaa.",
        "://",
        "://a:",
        "curl ",
        "Bearer ",
        "key ",
    ),
    *("-----BEGIN PRIVATE KEY-----", "QUESTION", "token aA1", "SG.", "\r", "a\r", "1 fail", "| "),
)


def main(_):
    ordinary = ("token " + corpus.Writer().text(250_000))[:1_000_000]
    for name, function in inner.text_functions().items():
        usual = timed(function, ordinary)
        texts = {unit: ("token " + unit * 1_000_000)[:1_000_000] for unit in UNITS}
        worst, unit = max((timed(function, text), unit) for unit, text in texts.items())
        growth = worst / timed(function, texts[unit][:250_000])
        print(
            f"{name:14} worst: {unit!r:32} {worst / usual:6.1f} x ordinary text,"
            f" growth {growth:.1f}",
            flush=True,
        )
