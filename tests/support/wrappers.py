"""The README's two wrappers, which put a command `acm` on PATH and cache its bytecode."""

import os
import re

from .sandbox import TESTS


def wrapper(language):
    """Return the README's block of `bat` or of `bash`."""
    readme = (TESTS.parent / "README.md").read_text(encoding="utf-8")
    (text,) = re.findall(rf"(?ms)^```{language}\n(.*?)^```", readme)
    return text


def spoil_unnoticed(script):
    """Make a script unfit to compile, keeping the size and the time by which Python knows it."""
    before = script.stat()
    script.write_bytes(b"!" * before.st_size)
    os.utime(script, ns=(before.st_atime_ns, before.st_mtime_ns))
