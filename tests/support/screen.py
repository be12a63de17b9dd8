"""What a command shows on a terminal of some size."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import termios
import unicodedata

READ_BYTES = 4096


def on_terminal(acm, *args, columns=80, rows=1000, code=0, typed=""):
    """Return all that a command prints when its three streams are one terminal."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    with open(terminal, "r+b", buffering=0) as streams:
        command = acm.start_on(streams, *args)
    os.write(screen, typed.encode())
    shown = b""
    # Reading fails with EIO once the command has ended.
    with open(screen, "rb", buffering=0) as source, contextlib.suppress(OSError):
        while block := source.read(READ_BYTES):
            shown += block
    text = shown.decode().replace("\r\n", "\n")
    assert code in (None, command.wait(acm.timeout)), text
    return re.sub(r"(?m)^.*\r\x1b\[K", "", text)  # a line of progress, which has been wiped


def without_colours(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def width_of(row):
    """Return how many columns a row of plain text takes."""
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in row)
