"""What a worker is started with: its brief, its command line and its environment."""

import json
import re
import stat
from dataclasses import dataclass

import pytest

from support import standin as do
from support.cli import Cli
from support.jobs import WORKERS, Boss, Gate
from support.mcp import Client
from support.repos import commit


@pytest.fixture
def boss(acm):
    return Boss(acm)


AUTO_MODES = {
    "codex": ["exec", "--json", "--approve-for-me", "--skip-git-repo-check", "-m big/model-1"],
    "claude": [
        "-p",
        "--permission-mode auto",
        "--output-format stream-json",
        "--verbose",
        "--model big/model-1",
    ],
    "opencode": ["run", "--format json", "--print-logs", "-m big/model-1"],
    "cursor": [
        "-p",
        "--output-format stream-json",
        "--auto-review --trust --approve-mcps",
        "--model big/model-1",
    ],
    "gemini": ["--skip-trust", "--approval-mode auto_edit", "-o stream-json", "-m big/model-1"],
    "copilot": [
        "--output-format json",
        "--no-ask-user",
        "--assisted-approval",
        "--model big/model-1",
    ],
}
BYPASSES = (
    r"--auto|--force|-f|--yolo|-y|yolo|--full-auto"
    r"|--dangerously.*|--allow-all.*|bypass.*|--experimental|danger.*"
)


def has(run, words):
    return f" {words} " in f" {' '.join(run.argv)} "


def after(run, flag):
    return run.argv[run.argv.index(flag) + 1]


def test_the_brief(boss, standin, state):
    worker = standin("codex")
    boss.call("note_add", text="The budget is 900 euros")
    task = "Write plan.md:\n  - keep  the   spacing\n\n# and this"
    job = boss.run("codex", task, done_when="Three days are planned", context="They dislike buses")
    brief = worker.runs[0].stdin
    assert "Plan the trip" in brief.split("\n")[0]
    assert f"\n{task}\n" in brief
    for part in (
        "Three days are planned",
        "They dislike buses",
        "The budget is 900 euros",
        "hold",
        "QUESTION:",
    ):
        assert part in brief
    assert not any("spacing" in word for word in worker.runs[0].argv)
    kept = list((state / "jobs").glob(f"{job['id']}*"))
    assert brief in [path.read_text() for path in kept]
    assert {stat.S_IMODE(path.stat().st_mode) for path in kept} == {0o600}


def test_the_brief_has_the_notes_that_hold_and_bear_on_the_task(boss, connect, standin):
    worker, other = standin("codex"), connect("gemini")
    other.call("note_add", text="The ryokan takes only cash at the desk", tier="long")
    old = boss.call("note_add", text="We leave on Monday")["id"]
    boss.call("note_add", text="We leave on Friday", supersedes=old)
    for number in range(20):
        other.call("note_add", text=f"Fact {number}: " + f"unrelated{number} " * 35, tier="long")
    boss.run("codex", "Book the ryokan, and find how much cash it needs")
    brief = worker.runs[0].stdin
    assert "only cash" in brief
    assert "Friday" in brief
    assert "Monday" not in brief
    assert len(brief) < 8000


@pytest.mark.parametrize("agent", ["codex", "opencode"])
def test_a_200_kb_brief_arrives_word_for_word(boss, standin, project, agent):
    line = "京都で \"say\" 'it' `touch x` $(touch y) \\n %s {0} ☔ ;\n"
    task = (line * (200_000 // len(line))).strip()
    worker = standin(agent)
    assert len(task.encode()) > 200_000
    assert boss.run(agent, task)["state"] == "done"
    assert f"\n{task}\n" in worker.runs[0].stdin
    assert {path.name for path in project.iterdir()} == {".git", "README.md"}


def test_secrets_reach_neither_the_worker_nor_the_state_folder(boss, standin, state):
    secret = "ghp_" + "aB3dE6gH9" * 4
    steps = [
        do.command(f"curl -H 'Authorization: Bearer {secret}'", secret, 1),
        do.say(f"Used {secret}"),
    ]
    worker = standin("codex", *steps, do.stderr(f"bad {secret}"), do.exit(1))
    job = boss.run("codex", f"Use {secret}", context=secret, done_when=secret)
    assert job["result"].startswith("Used ")
    assert secret not in json.dumps(job)
    boss.control(job, "reply", f"Try {secret}")
    assert [secret in run.stdin for run in worker.runs] == [False, False]
    assert [
        path for path in state.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ] == []


@pytest.mark.parametrize("agent", WORKERS)
def test_auto_mode_and_model_on_every_turn(boss, standin, project, agent):
    worker = standin(agent)
    boss.control(boss.run(agent, model="big/model-1"), "reply", "And more")
    assert len(worker.runs) == 2
    for run in worker.runs:
        assert [words for words in AUTO_MODES[agent] if not has(run, words)] == []
        assert [word for word in run.argv if re.fullmatch(BYPASSES, word)] == []
        assert run.cwd == run.env["PWD"] == str(project)
    if agent == "codex":  # its options must come before the subcommand
        assert run.argv[-3:] == ["resume", run.chat, "-"]
    if agent == "copilot":
        assert "AUTO_APPROVAL" in run.env["COPILOT_CLI_ENABLED_FEATURE_FLAGS"]


def test_read_only_uses_each_agents_own_means(boss, standin):
    workers = {agent: standin(agent) for agent in WORKERS if agent != "cursor"}
    jobs = boss.delegate(*({"to": agent, "task": "Review", "read_only": True} for agent in workers))
    assert [(job["state"], job.get("flags")) for job in jobs] == [("done", None)] * 5
    codex, claude, opencode, gemini, copilot = (worker.runs[0] for worker in workers.values())
    assert has(codex, "-s read-only")
    assert "--approve-for-me" not in codex.argv
    assert {"Edit", "Write", "Bash", "PowerShell"} <= set(
        after(claude, "--disallowedTools").split(",")
    )
    rules = json.loads(opencode.env["OPENCODE_CONFIG_CONTENT"])["permission"]
    assert (rules["edit"], rules["bash"]) == ("deny", "deny")
    assert has(gemini, "--approval-mode default")
    assert has(copilot, "--deny-tool write")
    assert "--assisted-approval" not in copilot.argv


def test_a_bad_task_is_refused_and_none_of_the_call_starts(boss, acm, standin):
    worker = standin("codex")
    standin("cursor")
    refusals = [
        ({"to": "cursor", "read_only": True}, "read-only"),
        ({"to": "vscode"}, "codex"),
        ({"to": "nobody"}, "codex"),
        ({"fallback": ["nobody"]}, "codex"),
        ({"model": "--yolo"}, "model"),
        ({"task": " "}, "task"),
        ({"task": "x" * 200_001}, "200,000"),
        ({"minutes": -1}, "minutes"),
    ]
    good = {"to": "codex", "task": "Go"}
    for fields, named in refusals:
        assert (
            named in boss.error("delegate", summary="Both", tasks=[good, good | fields])["message"]
        )
    assert "jobs" not in acm.json("status")
    assert worker.runs == []


def server_of(agent, run):
    """The command and the variables of the server that a run was given."""
    if agent == "codex":
        text = after(run, "-c")
        command, args = (
            json.JSONDecoder().raw_decode(re.split(rf"\b{key} ?= ?", text, maxsplit=1)[1])[0]
            for key in ("command", "args")
        )
        return [command, *args], dict(re.findall(r'(ACM_\w+) ?= ?"([^"]*)"', text))
    if agent == "opencode":
        entry = json.loads(run.env["OPENCODE_CONFIG_CONTENT"])["mcp"]["acm"]
        return entry["command"], entry["environment"]
    config = after(run, {"claude": "--mcp-config", "copilot": "--additional-mcp-config"}[agent])
    entry = json.loads(config)["mcpServers"]["acm"]
    return [entry["command"], *entry["args"]], entry["env"]


@dataclass(frozen=True)
class Registered(Cli):
    command: tuple = ()

    def argv(self, *args):
        return self.command


# The others take no server for one run.
@pytest.mark.parametrize("agent", ["codex", "claude", "opencode", "copilot"])
def test_a_worker_has_acms_tools_without_setup_and_is_in_its_callers_thread(
    acm, standin, tmp_path, agent
):
    boss = Boss(acm.using(flags=("--home", tmp_path / "a store", "--profile", "work")))
    worker = standin(agent, Gate().step)
    job = boss.start(agent)
    run = worker.started()
    command, env = server_of(agent, run)
    server = Client(Registered(acm.cwd, env=env, command=command), agent, run.chat)
    assert server.call("context", hold=["plan.md"])["thread"] == boss.call("context")["thread"]
    assert [(hold["agent"], hold["job"]) for hold in boss.call("context", full=True)["held"]] == [
        (agent, job["id"])
    ]
    assert (
        server.error("delegate", summary="More", tasks=[{"to": agent, "task": "Go"}])["error"]
        == "not_allowed"
    )


def test_the_callers_identity_is_dropped_and_its_logins_are_kept(acm, standin, tmp_path):
    identity = (
        *(
            "CODEX_THREAD_ID",
            "CLAUDE_CODE_SESSION_ID",
            "CLAUDECODE",
            "CLAUDE_CODE_ENTRYPOINT",
            "CLAUDE_CODE_SIMPLE",
        ),
        *(
            "CLAUDE_CODE_SAFE_MODE",
            "CLAUDE_CODE_SKIP_PROMPT_HISTORY",
            "CLAUDE_PROJECT_DIR",
            "OPENCODE",
        ),
        *("CURSOR_CONVERSATION_ID", "GEMINI_SESSION_ID", "GEMINI_CLI", "COPILOT_AGENT_SESSION_ID"),
    )
    kept = {
        "ANTHROPIC_API_KEY": "a",
        "CLAUDE_CONFIG_DIR": str(tmp_path),
        "CODEX_HOME": str(tmp_path),
        "OTHER": "é",
    }
    worker = standin("claude")
    job = Boss(acm.using(env=dict.fromkeys(identity, str(acm.cwd)) | kept), "codex").run("claude")
    env = worker.runs[0].env
    assert env.keys() & set(identity) == set()
    assert (kept | {"ACM_JOB": job["id"]}).items() <= env.items()


def test_opencode_keeps_the_users_own_settings_and_2_x_gets_its_own_flags(acm, standin):
    worker = standin("opencode", version="2.2.5")
    own = {"model": "mine", "mcp": {"other": {"enabled": True}}, "permission": {"webfetch": "deny"}}
    Boss(acm.using(env={"OPENCODE_CONFIG_CONTENT": json.dumps(own)})).run("opencode")
    run = worker.runs[0]
    config = json.loads(run.env["OPENCODE_CONFIG_CONTENT"])
    assert (config["model"], set(config["mcp"]), config["permission"]["webfetch"]) == (
        "mine",
        {"other", "acm"},
        "deny",
    )
    assert "--standalone" in run.argv
    assert "--dir" not in run.argv


def test_opencode_keeps_a_rule_that_covers_every_tool(acm, standin):
    worker = standin("opencode")
    Boss(acm.using(env={"OPENCODE_CONFIG_CONTENT": '{"permission":"ask"}'})).run("opencode")
    assert json.loads(worker.runs[0].env["OPENCODE_CONFIG_CONTENT"])["permission"].get("*") == "ask"


def test_a_worker_starts_in_its_callers_subfolder(acm, standin, project):
    commit(project, {"my docs/a.md": "a\n"})
    standin("opencode", do.edit("plan.md"))
    assert Boss(acm.using(cwd=project / "my docs"), "opencode").run("opencode")["files"] == [
        "my docs/plan.md"
    ]


def test_delegate_and_job_are_marked_destructive_and_open_world(boss):
    hints = {name: tool["annotations"] for name, tool in boss.tools().items()}
    for hint in ("destructiveHint", "openWorldHint"):
        assert {name for name in hints if hints[name][hint]} == {"delegate", "job"}
