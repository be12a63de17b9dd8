"""A server that begins as a plain script, and starts again without its syntax tree."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from support.repos import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")

RULE = "Never book a night bus"
PING = b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n'


def words_of(process):
    """Return a running process's command line."""
    return Path(f"/proc/{process.pid}/cmdline").read_text().split("\0")[:-1]


@pytest.mark.empty_home
def test_it_starts_again_in_the_same_process_and_leaves_nothing(connect, acm, sandbox):
    client = connect("codex", cache=None)
    words = words_of(client.process)
    assert words[1] == "-c"
    assert words[-4:] == [str(acm.script), "mcp", "--harness", "codex"]
    assert sorted(os.listdir(f"/proc/{client.process.pid}/fd")) == ["0", "1", "2"]
    assert (list(sandbox.home.iterdir()), list(sandbox.tmp.iterdir())) == ([], [])
    assert (client.close(), client.stderr) == (0, "")


def test_it_keeps_its_flags_and_imports_nothing_of_the_projects(connect, acm, project):
    for module in ("json", "marshal", "sqlite3"):
        write(project / f"{module}.py", "raise SystemExit('the project has run')\n")
    flags = ("--profile", "work")
    connect("codex", cache=None, flags=flags).call("note_add", text=RULE)
    assert RULE in acm.using(flags=flags)("notes")
    assert RULE not in acm("notes")


def test_it_serves_as_it_is_if_its_code_cannot_be_written(acm):
    def allow_only_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    with acm.using(cache=None).start("mcp", preexec_fn=allow_only_small_files) as server:
        server.stdin.write(PING)
        server.stdin.flush()
        assert b'"result"' in server.stdout.readline()
        assert "-c" not in words_of(server)


def test_it_starts_again_through_a_relative_link_too(connect, acm, project):
    (project / "memory").symlink_to(acm.script)
    client = connect("codex", cache=None, script="./memory")
    assert words_of(client.process)[1] == "-c"
    assert client.call("note_add", text=RULE)["id"]


def test_an_isolated_python_stays_so(acm, tmp_path):
    write(tmp_path / "sitecustomize.py", "print('PYTHONPATH was heeded')\n")
    env = acm.environment() | {"PYTHONPATH": str(tmp_path)}
    command = ["python3", "-I", acm.script, "mcp"]
    said = subprocess.run(command, input=PING, capture_output=True, env=env).stdout
    assert said == b'{"jsonrpc":"2.0","id":1,"result":{}}\n'


@pytest.mark.empty_home
def test_it_keeps_pythons_utf8_mode_and_so_starts_again_only_once(acm, sandbox):
    """Without that, it would start again for the locale; with no cache to write, for ever."""
    env = acm.environment() | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = ["python3", "-X", "utf8", acm.script, "mcp"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, **pipes) as server:
        server.stdin.write(PING)
        server.stdin.flush()
        assert b'"result"' in server.stdout.readline()
        assert words_of(server)[1:4] == ["-X", "utf8", "-c"]
    assert list(sandbox.home.iterdir()) == []
