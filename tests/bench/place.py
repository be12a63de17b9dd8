"""A throwaway home and project for one measurement."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.cli import Cli
from support.mcp import Client
from support.repos import make_repo
from support.sandbox import TESTS, Sandbox

DATA = TESTS / "data"


@contextmanager
def workplace():
    """Gives the command line, in an empty project."""
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder).resolve()) as sandbox:
        project = sandbox.root / "project"
        make_repo(project)
        yield Cli(project, cache=sandbox.root / "bytecode", timeout=1200)


@contextmanager
def server(acm, agent="copilot"):
    client = Client(acm, agent)
    try:
        yield client
    finally:
        client.discard()
