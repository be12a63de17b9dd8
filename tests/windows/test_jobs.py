"""Jobs on Windows's Python. A copy of python.exe plays node.exe, so an agent's script is Python."""

import json
import shutil

import pytest

from support.platforms import NPM_SHIM
from support.repos import commit, git, snapshot, write
from support.sandbox import until
from support.store import sql
from support.wine import GIT

# It leaves an orphan running, and once there is a file named go, runs that and ends its turn.
WORKER = """\
import json, os, subprocess, sys, time
brief = sys.stdin.buffer.read().decode()
sleeping = "import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', "
sleeping += "'import time; time.sleep(600)'], stdout=subprocess.DEVNULL).pid)"
orphan = int(subprocess.check_output([sys.executable, "-c", sleeping]))
with open("started.new", "w") as file:
    json.dump({"argv": sys.argv, "brief": brief, "pids": [os.getpid(), orphan]}, file)
os.replace("started.new", os.path.expanduser("~/started"))
while not os.path.exists(os.path.expanduser("~/go")):
    time.sleep(0.1)
with open("plan é.md", "w") as file:
    file.write("Nara")
with open(os.path.expanduser("~/go"), encoding="utf-8") as steps:
    exec(steps.read())
print(json.dumps({"type": "thread.started", "thread_id": "one"}))
print(json.dumps({"type": "turn.completed"}))
print(json.dumps({"type": "result", "subtype": "success"}))
"""
# Prints each process's parent and program, by its pid.
PROCESSES = """\
import ctypes, json, struct
kernel = ctypes.windll.kernel32
entry = struct.Struct("3IP3IlI260s0P")  # PROCESSENTRY32
space = ctypes.create_string_buffer(struct.pack("I", entry.size), entry.size)
snapshot, found = kernel.CreateToolhelp32Snapshot(2, 0), {}
while (kernel.Process32Next if found else kernel.Process32First)(snapshot, space):
    fields = entry.unpack(space.raw)
    found[fields[2]] = (fields[6], fields[9].partition(b"\\0")[0].decode())
print(json.dumps(found))
"""
KILL = """\
import contextlib, os, sys
for pid in {*map(int, sys.argv[1:])} - {os.getpid()}:
    with contextlib.suppress(OSError):
        os.kill(pid, 9)
"""
CURSORS_SHIM = '@echo off\r\npowershell.exe -File "%SCRIPT_DIR%\\cursor-agent.ps1" %*\r\n'


def put_node(machine, folder):
    """Put a python.exe in a folder as node.exe, with what it needs in order to start there."""
    write(folder / "node.exe", machine.python.read_bytes())
    for library in machine.python.parent.glob("*.dll"):
        shutil.copy(library, folder)
    write(folder / "pyvenv.cfg", f"home = {machine.spelled(machine.python.parent)}\n")


@pytest.fixture(autouse=True)
def codex(machine):
    put_node(machine, machine.programs)
    write(machine.programs / "codex.cmd", NPM_SHIM.format("codex.js"))
    write(machine.programs / "codex", "#!/bin/sh\n")  # npm adds one for Git Bash
    write(machine.programs / "node_modules/tool/codex.js", WORKER)


def started(home):
    until((home / "started").exists, 60)
    return json.loads((home / "started").read_text())


def processes(machine):
    return {int(pid): found for pid, found in json.loads(machine.evaluate(PROCESSES)).items()}


def workers(machine):
    return [pid for pid, (_, program) in processes(machine).items() if program == "node.exe"]


def kill(machine, pids):
    machine.evaluate(KILL, *pids)


def start_job(acm, home):
    (job,) = acm.json("delegate", "codex", "Plan", "--seconds", 0)["jobs"]
    return job["id"], started(home)["pids"]


def test_a_job_gets_its_task_whole_and_leaves_no_process(acm, machine, home, state):
    task = 'Plan "京都" & %PATH% | more'
    write(home / "go", "")
    (job,) = acm.json("delegate", "codex", "-", stdin=task)["jobs"]
    assert (job["state"], job["files"]) == ("done", ["plan é.md"])
    assert task in started(home)["brief"]
    assert workers(machine) == []
    assert not (state / "faults.log").exists()


def test_cancel_ends_the_worker_and_its_orphan(acm, machine, home):
    job, pids = start_job(acm, home)
    assert sorted(workers(machine)) == sorted(pids)
    assert acm.json("job", job, "cancel")["jobs"][0]["state"] == "cancelled"
    assert workers(machine) == []


def test_a_killed_supervisor_takes_its_worker_along(acm, machine, home):
    job, (worker, _) = start_job(acm, home)
    supervisor, _ = processes(machine)[worker]
    kill(machine, [supervisor])
    until(lambda: not workers(machine))
    assert acm.json("read", job)["state"] == "failed"


def test_a_job_outlives_the_end_of_its_servers_whole_tree(acm, machine, home):
    """Codex does that with `taskkill /T`, which Wine lacks."""
    server = acm.connect("claude")
    programs = {pid: program for pid, (_, program) in processes(machine).items()}
    (job,) = server.call(
        "delegate", summary="Plan", tasks=[{"to": "codex", "task": "Plan"}], seconds=0
    )["jobs"]
    started(home)
    now = processes(machine)
    tree = {pid for pid in now if now[pid][1] == programs.get(pid) == "python.exe"}
    while children := {pid for pid, (parent, _) in now.items() if parent in tree} - tree:
        tree |= children
    kill(machine, tree)
    server.process.wait(20)
    write(home / "go", "")
    until(lambda: acm.json("read", job["id"])["state"] != "running", 60)
    assert acm.json("read", job["id"])["state"] == "done"


def test_after_a_power_cut_no_process_is_killed_for_its_pid(acm, machine, home, state):
    job, _ = start_job(acm, home)
    machine.switch_off()
    machine.switch_on()
    bystander = machine.start(machine.python, "-uc", "import os; print(os.getpid()); input()")
    pid = int(bystander.stdout.readline())
    recorded = json.dumps({pid: ""})  # as the first release has it
    sql(state, "UPDATE jobs SET processes = ?", recorded)
    assert acm.json("read", job)["state"] == "failed"
    assert bystander.poll() is None


def test_cursors_own_batch_file_leads_to_its_newest_whole_version(acm, machine, home):
    write(machine.programs / "cursor-agent.cmd", CURSORS_SHIM)
    for version in ("2026.9.30-aaaaaaa", "2026.10.22-08-00-00-27dcf5f"):
        put_node(machine, machine.programs / "versions" / version)
        write(machine.programs / "versions" / version / "index.js", WORKER)
    write(machine.programs / "versions/2026.11.1-bbbbbbb/index.js", "half unpacked")
    write(home / "go", "")
    assert acm.json("delegate", "cursor", "Plan")["jobs"][0]["state"] == "done"
    assert "2026.10.22" in started(home)["argv"][0]


IN_WORKTREE = """\
for name in ("src/latin é.txt", "both.txt", "go.bat", "new.cmd", "my keys/local.env"):
    with open(name, "ab") as file:
        file.write(b"more\\r\\n")
os.chmod("gone.txt", 0o600)
os.remove("gone.txt")
os.rename("notes.md", "between")  # Wine ignores a change of case alone
os.rename("between", "NOTES.md")
subprocess.run("git add --all".split(), stdout=sys.stderr, check=True)
subprocess.run("git commit --message Work".split(), stdout=sys.stderr, check=True)
"""


@pytest.mark.skipif(not GIT, reason="WINDOWS_GIT names no folder with a git.exe")
@pytest.mark.parametrize("autocrlf", ["true", "false"])
def test_a_worktrees_work_is_merged(acm, machine, home, project, state, autocrlf):
    shutil.copytree(GIT, machine.programs, dirs_exist_ok=True)
    git(project, "config", "core.autocrlf", autocrlf)
    git(project, "config", "core.ignoreCase", "true")
    git(project, "config", "core.fileMode", "false")
    lines = b"1\r\n2\r\n3\r\n"
    tracked = dict.fromkeys(("both.txt", "go.bat", "gone.txt", "notes.md"), lines)
    commit(project, tracked | {"src/latin é.txt": b"caf\xe9\r\n"})
    write(project / "my keys/local.env", b"A=1\r\n")
    (project / "gone.txt").chmod(0o444)
    write(home / "go", IN_WORKTREE)
    (job,) = acm.json("delegate", "codex", "Plan", "--worktree", "--seconds", 55)["jobs"]
    assert job["state"] == "done", job
    assert "local.env" not in git(project, "ls-tree", "-r", job["branch"])

    write(project / "both.txt", b"0\r\n" + lines)
    acm("job", job["id"], "merge")
    files = {name: data for name, data in snapshot(project).items() if not name.startswith(".git/")}
    assert files == {
        "README.md": b"# Trip\n",
        "NOTES.md": lines,
        "both.txt": b"0\r\n" + lines + b"more\r\n",
        "go.bat": lines + b"more\r\n",
        "new.cmd": b"more\r\n",
        "my keys/local.env": b"A=1\r\nmore\r\n",
        "plan é.md": b"Nara",
        "src/latin é.txt": b"caf\xe9\r\nmore\r\n",
    }
    assert list((state / "worktrees").iterdir()) == []
