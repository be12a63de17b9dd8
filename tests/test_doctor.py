"""acm doctor names what is wrong, gives a command that mends it, and exits 1 on a real problem."""

import hashlib
import json
import re
import shlex
import subprocess

import pytest

from support.chats import ClaudeChat
from support.cli import ACM
from support.repos import snapshot, write
from support.settings import AGENTS, HOOKS, parsed, pretend_installed


def said(checks, subject):
    return "\n".join(check["text"] for check in checks if check["subject"] == subject)


def healthy(acm):
    return acm.json("doctor")["checks"]


def problems(acm):
    return [check for check in acm.json("doctor", code=1)["checks"] if check["state"] == "problem"]


def test_a_bare_machine_is_described_and_left_as_it_is(acm, herdr, sandbox, state):
    (sandbox.bin / "tmux").unlink(missing_ok=True)
    checks = healthy(acm)
    assert re.search(r"Python 3\..*SQLite 3\..*with FTS5", said(checks, "python"))
    assert {said(checks, name) for name in AGENTS} == {"not installed"}
    assert said(checks, "tmux").startswith("not installed")
    assert said(checks, "herdr") == "installed"
    assert not state.exists()


def test_after_setup_every_agent_starts_and_is_hooked(acm, connect, home):
    pretend_installed(home)
    assert "fix: acm setup claude" in acm("doctor", code=1)
    acm("setup")
    before, checks, tools = snapshot(home), healthy(acm), len(connect().tools())
    assert all(f"lists {tools} tools" in said(checks, agent) for agent in AGENTS)
    assert all("hooks are" in said(checks, agent) for agent in HOOKS)
    assert snapshot(home) == before


def test_what_the_user_may_have_chosen_is_no_problem(acm, home, sandbox):
    (sandbox.bin / "acm").symlink_to(ACM)
    pretend_installed(home, "gemini")
    acm("setup", "claude", "--no-hooks")
    acm("setup", "cursor", "--scope", "project")
    pretend_installed(home, "cursor")
    checks = healthy(acm)
    assert "not registered" in said(checks, "gemini")
    assert "no hooks" in said(checks, "claude")
    assert "project" in said(checks, "cursor")


@pytest.mark.parametrize("scopes", ["project", "user project"])
def test_a_projects_entries_need_acm_on_path(acm, home, sandbox, scopes):
    pretend_installed(home, "claude")
    for scope in scopes.split():
        acm("setup", "claude", "--scope", scope)
    (problem,) = problems(acm)
    assert "from PATH, where it is not" in problem["text"]
    assert "copy acm.py" in problem["fix"]
    (sandbox.bin / "acm").symlink_to(ACM)
    assert "registered" in said(healthy(acm), "claude")


def test_setup_and_doctor_name_the_agents_that_must_trust_a_project_first(acm, home, sandbox):
    (sandbox.bin / "acm").symlink_to(ACM)
    pretend_installed(home, "codex")
    pretend_installed(home, "opencode")
    assert "count in Codex only once you have trusted" in acm("setup", "--scope", "project")
    checks = healthy(acm)
    assert "trusted this folder" in said(checks, "codex")
    assert "trusted this folder" not in said(checks, "opencode")


def test_codex_hooks_count_as_trusted_until_they_change(acm, home):
    acm("setup", "codex")
    assert re.search(r"not trusted.*\n.*/hooks", acm("doctor"))
    config, file = home / ".codex/config.toml", home / ".codex/hooks.json"
    for event, (group,) in parsed(file)["hooks"].items():
        name = "_".join(re.findall("[A-Z][a-z]+", event)).lower()
        trusted = group | {
            "event_name": name,
            "hooks": [hook | {"async": False} for hook in group["hooks"]],
        }
        digest = hashlib.sha256(
            json.dumps(trusted, sort_keys=True, separators=(",", ":")).encode()
        ).hexdigest()
        write(
            config,
            f'{config.read_text()}[hooks.state."{file}:{name}:0:0"]\n'
            f'trusted_hash = "sha256:{digest}"\n',
        )
    assert "not trusted" not in acm("doctor")
    acm("setup", "codex", "--profile", "work")
    assert "not trusted" in acm("doctor")


def test_a_moved_acm_is_found_out_and_the_fix_mends_it(acm, tmp_path):
    script = write(tmp_path / "acm.py", ACM.read_bytes())
    acm.using(script=script)("setup", "opencode")
    script.unlink()
    (problem,) = problems(acm)
    assert str(script) in problem["text"]
    acm(*shlex.split(problem["fix"])[1:])
    assert "starts" in said(healthy(acm), "opencode")


def test_another_acm_is_a_problem_and_an_exact_copy_is_none(acm, tmp_path):
    script = write(tmp_path / "acm.py", ACM.read_bytes())
    acm.using(script=script)("setup", "vscode")
    assert "starts" in said(healthy(acm), "vscode")
    write(script, ACM.read_bytes() + b"# older\n")
    assert f"another acm, {script}" in said(problems(acm), "vscode")


def test_a_server_that_does_not_say_which_file_it_is_is_a_problem(acm, home):
    tools = json.dumps({"jsonrpc": "2.0", "id": 2, "result": {"tools": [{"name": "context"}]}})
    server = {"command": "echo", "args": [tools]}
    write(home / ".cursor/mcp.json", json.dumps({"mcpServers": {"acm": server}}))
    assert "an older acm, or another program" in said(problems(acm), "cursor")


@pytest.mark.parametrize("agent", HOOKS)
def test_a_hook_line_that_its_shell_cannot_run_is_a_problem(acm, home, agent):
    acm("setup", agent)
    path = home / HOOKS[agent][0]
    write(path, path.read_text().replace("launcher.py hook start", "gone.py hook start"))
    (problem,) = problems(acm)
    assert re.search("start hook does not answer.*gone.py", problem["text"])
    acm(*shlex.split(problem["fix"])[1:])
    assert "gone.py" not in path.read_text()


def test_hooks_are_run_in_their_agents_own_shell(acm, sandbox):
    acm("setup", "gemini")
    (sandbox.bin / "bash").unlink()
    assert "bash is not on PATH" in said(problems(acm), "gemini")


def test_a_plugins_command_is_run_too(acm, home):
    acm("setup", "pi")
    path = home / ".pi/agent/extensions/acm.js"
    write(path, path.read_text().replace("launcher.py", "gone.py"))
    assert "gone.py" in said(problems(acm), "pi")


@pytest.mark.parametrize(
    ("command", "cause"), [("true", "no tools"), ("gone", "gone"), ("npx", "agent-cowork-memory")]
)
def test_a_command_that_is_not_acm_is_a_problem(acm, home, command, cause):
    write(home / ".cursor/mcp.json", json.dumps({"mcpServers": {"acm": {"command": command}}}))
    (problem,) = problems(acm)
    assert cause in problem["text"]
    assert problem["fix"] == "acm setup cursor"


@pytest.mark.parametrize(
    ("agent", "name"),
    [("codex", ".codex/config.toml"), ("codex", HOOKS["codex"][0]), ("claude", HOOKS["claude"][0])],
)
def test_a_settings_file_that_no_longer_parses_is_named(acm, home, agent, name):
    acm("setup", agent)
    write(home / name, (home / name).read_text() + "}\n")
    assert re.search(rf"{name}.*line \d+", said(problems(acm), agent))


def test_a_store_that_others_can_read_is_mended_by_the_fix(acm, tmp_path):
    acm = acm.using(flags=("--home", tmp_path / "my store"))
    acm("note", "Trains leave at nine")
    (tmp_path / "my store").chmod(0o755)
    (tmp_path / "my store/memory.sqlite3").chmod(0o644)
    fixes = [problem["fix"] for problem in problems(acm)]
    assert len(fixes) == 2
    subprocess.run(["sh", "-ec", "\n".join(fixes)], check=True)
    assert "sound" in said(healthy(acm), "store")


@pytest.mark.parametrize(("name", "fix"), [("memory", "acm restore"), ("chats", "acm index --all")])
def test_a_damaged_store_is_named_and_kept(acm, project, state, name, fix):
    ClaudeChat(project, [{"user": "Find a hotel", "assistant": "Found one."}])
    acm("setup", "claude", "--no-hooks")
    acm("note", "Trains leave at nine")
    acm("index")
    path = state / f"{name}.sqlite3"
    damaged = path.read_bytes()[:8192].ljust(path.stat().st_size, b"\xff")
    write(path, damaged)
    (problem,) = problems(acm)
    assert path.name in problem["text"]
    assert fix in problem["fix"]
    assert damaged in snapshot(state).values()  # the index may be set aside


def test_a_changed_transcript_format_is_a_problem(acm, project):
    acm("setup", "claude", "--no-hooks")
    chats = [
        ClaudeChat(project, [{"user": "Find a hotel", "assistant": "Found one."}]) for _ in range(3)
    ]
    assert "3 chats read" in said(healthy(acm), "claude").splitlines()
    write(chats[0].path, chats[0].path.read_text().replace('"message":', '"utterance":'))
    found = said(problems(acm), "claude")
    assert "2 chats read, 1 not understood" in found
    assert chats[0].id in found


def test_a_fix_keeps_the_flags_of_the_earlier_setup(acm, home):
    acm("setup", "opencode", "--no-hooks", "--profile", "work")
    launcher = home / ".config/acm/launcher.py"
    before = snapshot(home / ".config")
    launcher.unlink()
    (problem,) = problems(acm)
    assert "ends your earlier" not in acm(*shlex.split(problem["fix"])[1:])
    assert snapshot(home / ".config") == before
    assert "ends your earlier `--profile=work --no-hooks` for OpenCode" in acm("setup", "opencode")


def test_an_agent_without_its_program_is_said_to_take_no_jobs(acm, standin):
    standin("codex")
    assert re.findall(r"(\w+) takes no jobs", acm("setup", "codex", "cursor")) == ["Cursor"]
    checks = healthy(acm)
    assert "until `cursor-agent` is on PATH" in said(checks, "cursor")
    assert "no jobs" not in said(checks, "codex")


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode", "gemini", "cursor", "pi"])
@pytest.mark.parametrize("flags", [[], ["--profile=work", "--no-hooks"]])
def test_a_fix_keeps_the_trust_in_delegation(acm, home, agent, flags):
    acm("setup", agent, "--trust-delegate", *flags)
    pretend_installed(home, "kilo")
    (home / ".config/acm/launcher.py").unlink()
    (problem,) = problems(acm)  # an agent that was left out is none
    assert shlex.split(problem["fix"]) == ["acm", "setup", agent, *flags, "--trust-delegate"]
