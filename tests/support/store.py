"""acm's own SQLite files, for looking inside them and for making things older."""

import contextlib
import sqlite3


def sql(state, query, *values, file="memory.sqlite3"):
    """Run and commit one statement on a store that exists, and return its rows."""
    uri = f"{(state / file).as_uri()}?mode=rw"
    with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=30)) as db, db:
        return db.execute(query, values).fetchall()
