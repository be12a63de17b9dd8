"""Where a measurement takes place: a throwaway home and project, and the data that it reads."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.cli import Cli
from support.mcp import Client
from support.repos import make_repo
from support.sandbox import TESTS, Sandbox

DATA = TESTS / "data"
TIMEOUT_SECONDS = 1200


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_data_set(name):
    """Return what tests/data/NAME.json holds."""
    return read_json(DATA / f"{name}.json")


@contextmanager
def workplace():
    """Yield acm's command line, in an empty project with a throwaway home."""
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder).resolve()) as sandbox:
        project = sandbox.root / "project"
        make_repo(project)
        yield Cli(project, cache=sandbox.root / "bytecode", timeout=TIMEOUT_SECONDS)


@contextmanager
def server(acm, agent="copilot"):
    """Yield the client of a new MCP server, and kill the server afterwards."""
    client = Client(acm, agent)
    try:
        yield client
    finally:
        client.discard()
