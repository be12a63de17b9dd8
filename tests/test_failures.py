"""When something fails, acm says what, keeps what it has, and does not keep the agent waiting."""

import json
import resource
import time

import pytest

from support import standin as do
from support.chats import ClaudeChat
from support.faults import UNPRIVILEGED, under, write_lock
from support.jobs import Boss, Gate
from support.repos import make_repo, write
from support.sandbox import until

# Stands for a bug: every time in a transcript is read with this.
BUG = """\
import datetime
class Broken(datetime.datetime):
    def fromisoformat(text):
        raise KeyError('no such thing')
datetime.datetime = Broken
"""
# Adds up the seconds for which acm would wait for locks, and lets it wait for none.
COUNTED_WAITS = """\
import re, sqlite3, sys, time
waited, now = [0], time.monotonic
time.monotonic = lambda: now() + waited[0]
class Counting(sqlite3.Connection):
    def execute(self, sql, *values):
        if found := re.match(r'PRAGMA busy_timeout = (\\d+)', sql):
            waited[0] += int(found[1]) / 1000
            print('waited', waited[0], file=sys.stderr)
            sql = 'PRAGMA busy_timeout = 0'
        return super().execute(sql, *values)
connect = sqlite3.connect
sqlite3.connect = lambda *given, **options: connect(*given, factory=Counting, **options)
"""


def start_hook(acm):
    payload = {"session_id": "new", "cwd": str(acm.cwd), "source": "startup"}
    return acm.run("hook", "start", "--harness", "claude", stdin=json.dumps(payload))


def test_a_context_file_that_cannot_be_taken_in_is_said_to_be_out_of_date(acm, project, state):
    write(project / ".context/CONTEXT.md", "# Rules\nthe old rule\n")
    acm("notes")
    write(project / ".context/CONTEXT.md", "# Rules\nthe new rule\n")
    for path in [*state.glob("*.sqlite3"), state]:
        path.chmod(0o500)
    assert "out of date" in under(acm, UNPRIVILEGED).json("notes")["problems"][0]


@pytest.mark.parametrize("is_new", [False, True], ids=["known project", "new project"])
def test_a_hook_waits_under_two_seconds_for_a_locked_store_and_doctor_says_why(
    acm, project, state, tmp_path, is_new
):
    acm("notes")
    here = acm.using(cwd=make_repo(tmp_path / "new")) if is_new else acm
    write(here.cwd / ".context/CONTEXT.md", "# Rules\nthe rule\n")
    with write_lock(state / "memory.sqlite3"):
        lines = start_hook(under(here, COUNTED_WAITS)).stderr.splitlines()
    assert 0 < max(float(line.split()[1]) for line in lines if line.startswith("waited")) < 2
    assert "hook start" in acm.run("doctor", code=None).stdout


def test_a_jobs_answer_waits_for_a_store_that_cannot_be_written(acm, standin, state):
    gate = Gate()
    worker = standin("codex", gate.step, do.say("THE FINDINGS"))
    boss = Boss(acm)
    job = boss.start("codex")
    worker.started()
    # A limit on the size of its files is a full disk to the supervisor.
    supervisor = worker.runs[0].ppid
    resource.prlimit(supervisor, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    gate.open()
    until(lambda: "It has ended" in boss.status(job).get("doing", ""))
    resource.prlimit(
        supervisor, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY)
    )
    ended = boss.ended(job)
    assert (ended["state"], ended["result"]) == ("done", "THE FINDINGS")


def test_a_bug_is_called_one_and_the_debug_variable_shows_where(acm, project):
    ClaudeChat(project, [{"user": "Go"}], at=time.time())
    (problem,) = under(acm.using(launcher=None), BUG).json("chats")["problems"]
    assert "A fault in acm: KeyError" in problem
    assert "cannot read" not in problem
    with under(acm.using(env={"ACM_DEBUG": "1"}), BUG).start("chats") as process:
        assert b"Traceback" in process.communicate()[1]


def test_a_detached_process_logs_its_failure(acm, state):
    with open("/dev/null", "w") as nowhere:
        assert acm.start("read", "n_000000000000", stderr=nowhere).wait() == 1
    assert "read: This project has no note" in acm.run("doctor", code=None).stdout
    acm.run("read", "n_000000000001", code=1)
    assert len((state / "faults.log").read_text().splitlines()) == 1


def test_an_agent_started_from_anothers_shell_is_not_taken_for_the_user(acm, project):
    chat = ClaudeChat(project, [{"user": "the ibex plan"}])
    acm("config", "agents", "claude")
    nested = acm.using(env={"CODEX_THREAD_ID": "x", "CLAUDECODE": "1"})
    assert nested.json("resume", chat.id, code=1)["error"] == "not_allowed"


def test_a_worker_cannot_start_another_agent(acm, project, standin):
    chat = ClaudeChat(project, [{"user": "Go"}])
    claude = standin("claude")
    worker = acm.using(env={"ACM_JOB": "j_000000000000"})
    assert worker.json("resume", chat.id, "--in", "claude", code=1)["error"] == "not_allowed"
    assert not claude.runs
