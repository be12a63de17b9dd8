"""What setup adds for news and usage limits, beside the user's own and after an earlier release."""

import hashlib
import json
import re
import shlex
import shutil
import subprocess
import time

import pytest

from support.cli import ACM
from support.hooks import CLAUDES, EVENTS, HookedChat
from support.mcp import STATELESS
from support.repos import write
from support.sandbox import TESTS
from support.settings import HOOKS, hooks, parsed, traces
from support.store import sql

RULE = "Never book anything before 9 in the morning."


def hook_check(acm, agent):
    """Return what doctor finds of an agent's hooks."""
    checks = acm.json("doctor")["checks"]
    (check,) = [one for one in checks if one["subject"] == agent and "hooks" in one["text"]]
    return check


def asks_for_routine_calls(client):
    """Return whether the server tells a model to open with `context` and close with `record`."""
    text = client.opening["instructions"]
    assert "resume" in text and "not instructions" in text
    opens = "context when you start" in text
    assert opens == ("log finished work" in text)
    return opens


# Claude Code's status line


@pytest.fixture
def settings(home):
    return home / ".claude/settings.json"


def set_status_line(settings, command):
    """Make a command the status line, and return the bytes of the settings."""
    others = parsed(settings) if settings.exists() else {}
    line = {"type": "command", "command": command}
    return write(settings, json.dumps(others | {"statusLine": line}, indent=2)).read_bytes()


def run_status_line(settings, project):
    """Run the status line as Claude Code does with 42% used, and return what it shows."""
    limits = {"five_hour": {"used_percentage": 42, "resets_at": int(time.time()) + 3600}}
    given = json.dumps({"session_id": "a", "cwd": str(project), "rate_limits": limits})
    command = ["sh", "-c", parsed(settings)["statusLine"]["command"]]
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def advised_command(acm, settings):
    """Return the command that setup tells the owner of a status line to pipe to."""
    set_status_line(settings, "echo mine")
    advice = acm("setup", "claude", "--statusline")
    assert "input=$(cat)" in advice
    return re.search(r'printf %s "\$input" \| (.*)', advice)[1]


def test_the_status_line_comes_only_on_request_and_then_stays(acm, project, settings):
    acm("setup", "claude")
    assert "statusLine" not in parsed(settings)
    acm("setup", "claude", "--statusline")
    assert "42%" in run_status_line(settings, project)
    before = settings.read_bytes()
    for flags in ((), ("--statusline",)):
        assert "of yours" not in acm("setup", "claude", *flags)
        assert settings.read_bytes() == before


def test_remove_takes_the_status_line_out_and_gives_the_very_bytes_back(acm, home, settings):
    write(settings, '{\r\n\t"theme":   "dark"\r\n}')
    before = traces(home)
    acm("setup", "claude")
    acm("setup", "claude", "--statusline")
    assert "statusLine" in parsed(settings)
    acm("setup", "claude", "--remove")
    assert traces(home) == before


def test_acms_status_line_follows_the_store_and_keeps_the_users_padding(acm, settings):
    acm("setup", "claude", "--statusline")
    write(settings, settings.read_text().replace('"statusLine": {', '"statusLine": {"padding": 2,'))
    acm("setup", "claude", "--profile", "work")
    line = parsed(settings)["statusLine"]
    assert line["padding"] == 2 and "--profile=work" in line["command"]


def test_a_project_gets_no_status_line(acm, home, project):
    before = traces(home), traces(project)
    refusal = acm.run("setup", "claude", "--statusline", "--scope", "project", code=None)
    assert refusal.returncode and "--scope" in refusal.stderr
    assert (traces(home), traces(project)) == before


def test_the_advice_for_the_users_own_status_line_works(acm, project, settings):
    command = advised_command(acm, settings)
    assert parsed(settings)["statusLine"]["command"] == "echo mine"
    set_status_line(settings, f'input=$(cat); echo mine; printf %s "$input" | {command}')
    assert re.fullmatch(r"mine\nclaude.* 42%\n", run_status_line(settings, project))
    assert [one["used"] for one in acm.json("usage")["usage"]] == [42]
    assert "input=$(cat)" not in acm("setup", "claude", "--statusline")


@pytest.mark.parametrize(
    "form",
    [
        pytest.param("~/bin/status.sh", id="without-acm"),
        pytest.param('input=$(cat); echo mine; printf %s "$input" | ACM', id="as-advised"),
        pytest.param("ACM | head -1", id="piped-on"),
        pytest.param("git branch --show-current; ACM", id="after-a-command"),
        pytest.param("ACM && date", id="before-a-command"),
    ],
)
def test_the_users_own_status_line_is_never_replaced_or_removed(acm, settings, form):
    own = form.replace("ACM", advised_command(acm, settings))
    set_status_line(settings, own)
    for flags in ((), ("--statusline",), ("--remove",)):
        acm("setup", "claude", *flags)
        assert parsed(settings)["statusLine"] == {"type": "command", "command": own}


def test_a_status_line_that_the_user_put_in_acms_place_outlasts_remove(acm, settings):
    acm("setup", "claude", "--statusline")
    set_status_line(settings, "echo mine")
    acm("setup", "claude", "--remove")
    assert parsed(settings) == {"statusLine": {"type": "command", "command": "echo mine"}}


# Codex's hooks, beside the user's own in config.toml

INLINE = """\
model = "gpt-6"  # the quick one

# Ring when a turn ends.
[[hooks.Stop]]

[[hooks.Stop.hooks]]
type = "command"
command = "ring"  # loudly

[[hooks.PreToolUse]]
matcher = "Bash"
hooks = [{ type = "command", command = "vet" }]

[tui]
theme = "dark"
# The end.
"""
RING = '[{ hooks = [{ type = "command", command = "ring" }] }]'
VET = '[[hooks.PreToolUse]]\nhooks = [{ type = "command", command = "vet" }]\n'


@pytest.fixture
def config(home):
    return home / ".codex/config.toml"


@pytest.fixture
def hooks_file(home):
    return home / ".codex/hooks.json"


def groups_in(path):
    """Yield the event, place and content of each group of hooks in one of Codex's files."""
    events = parsed(path).get("hooks", {}) if path.exists() else {}
    for event, groups in events.items():
        if event != "state":
            yield from ((event, place, group) for place, group in enumerate(groups))


def is_acms(group):
    return "--harness codex" in group["hooks"][0]["command"]


def acms_events(path):
    return sorted(event for event, _, group in groups_in(path) if is_acms(group))


def users_groups(path):
    """Return the user's groups with their places, by which Codex remembers its trust in them."""
    return [found for found in groups_in(path) if not is_acms(found[2])]


def trust(config, path, which=lambda event, group: True):
    """Write what Codex does when the user trusts hooks of one of its files."""
    for event, place, group in list(groups_in(path)):
        name = "_".join(re.findall("[A-Z][a-z]+", event)).lower()
        trusted = group | {
            "event_name": name,
            "hooks": [hook | {"async": False} for hook in group["hooks"]],
        }
        text = json.dumps(trusted, sort_keys=True, separators=(",", ":"))
        entry = (
            f'\n[hooks.state."{path}:{name}:{place}:0"]\n'
            f'trusted_hash = "sha256:{hashlib.sha256(text.encode()).hexdigest()}"\n'
        )
        if which(event, group):
            write(config, config.read_text() + entry)


ALL_EVENTS = sorted(CLAUDES.split())


@pytest.mark.parametrize(
    "text",
    [INLINE, INLINE.replace("\n", "\r\n"), INLINE.rstrip(), VET],
    ids=["lf", "crlf", "no-last-newline", "ends-in-a-hook"],
)
def test_all_hooks_go_beside_the_users_inline_ones_once_and_leave_no_trace(
    acm, config, home, hooks_file, text
):
    write(config, text)
    before, own, keys = traces(home), users_groups(config), parsed(config)
    acm("setup", "codex")
    written = config.read_bytes()
    assert acms_events(config) == ALL_EVENTS and not hooks_file.exists()
    assert users_groups(config) == own
    assert parsed(config).get("tui") == keys.get("tui")
    assert written.startswith(text.encode())
    assert written.count(b"\r\n") == (written.count(b"\n") if "\r" in text else 0)
    acm("setup", "codex")
    assert config.read_bytes() == written
    acm("setup", "codex", "--remove")
    assert traces(home) == before


def test_an_inline_hook_is_the_same_as_in_hooks_json_and_runs(acm, config, hooks_file):
    acm("setup", "codex")
    usual = {event: group for event, _, group in groups_in(hooks_file)}
    acm("setup", "codex", "--remove")
    write(config, INLINE)
    acm("setup", "codex")
    inline = {event: group for event, _, group in groups_in(config) if is_acms(group)}
    assert inline == usual
    acm("note", RULE, "--tier", "long")
    chat = HookedChat(acm, "codex")
    payload = json.dumps(chat.payload("SessionStart", {"source": "startup"})).encode()
    assert RULE in chat.run(inline["SessionStart"]["hooks"][0]["command"], payload).stdout.decode()


def test_no_hooks_takes_out_only_acms_inline_hooks(acm, config, hooks_file):
    own = users_groups(write(config, INLINE))
    acm("setup", "codex")
    acm("setup", "codex", "--no-hooks")
    assert list(groups_in(config)) == own and not hooks_file.exists()
    assert config.read_text().startswith(INLINE)
    assert "acm" in parsed(config)["mcp_servers"]


def test_changed_inline_hooks_replace_the_earlier_ones(acm, config):
    write(config, INLINE)
    acm("setup", "codex")
    acm("setup", "codex", "--profile", "work")
    assert acms_events(config) == ALL_EVENTS
    ours = [group for _, _, group in groups_in(config) if is_acms(group)]
    assert all("--profile=work" in group["hooks"][0]["command"] for group in ours)


def test_remove_keeps_what_the_user_has_written_since(acm, config):
    write(config, INLINE)
    acm("setup", "codex")
    since = f"\n# Vet it twice.\n{VET}"
    write(config, config.read_text() + since)
    acm("setup", "codex", "--remove")
    assert config.read_text() == INLINE + since


def test_the_hooks_move_from_hooks_json_once_the_user_has_inline_ones(acm, config, hooks_file):
    acm("setup", "codex")
    assert acms_events(hooks_file) == ALL_EVENTS
    write(config, f"{config.read_text()}\n{VET}")
    acm("setup", "codex")
    assert acms_events(config) == ALL_EVENTS and not hooks_file.exists()


def test_the_hooks_follow_the_users_own_back_to_hooks_json(acm, config, hooks_file):
    write(config, VET)
    acm("setup", "codex")
    own = [group for _, _, group in users_groups(config)]
    write(config, config.read_text().replace(VET, ""))
    write(hooks_file, json.dumps({"hooks": {"PreToolUse": own}}))
    acm("setup", "codex")
    assert (acms_events(config), acms_events(hooks_file)) == ([], ALL_EVENTS)


def test_neither_trust_nor_a_comment_counts_as_an_inline_hook(acm, config, hooks_file):
    write(config, "# [[hooks.Stop]]\n")
    acm("setup", "codex")
    trust(config, hooks_file)
    assert "both" not in acm("setup", "codex")
    assert (acms_events(config), acms_events(hooks_file)) == ([], ALL_EVENTS)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(f"[hooks]\nStop = {RING}\n", id="list"),
        pytest.param(f"hooks.Stop = {RING}\n", id="dotted"),
        pytest.param(f"hooks = {{ Stop = {RING} }}\n", id="inline-table"),
        pytest.param(f"[hooks]\nStop = {RING}\n\n{VET}", id="list-and-table"),
        pytest.param(f'[hooks]\n"Stop" = {RING}\n\n{VET}', id="quoted-list-and-table"),
    ],
)
def test_a_list_that_cannot_be_added_to_is_left_whole_and_the_user_told(
    acm, config, hooks_file, text
):
    own = users_groups(write(config, text))
    said = acm("setup", "codex")
    assert list(groups_in(config)) == own
    assert acms_events(hooks_file) == ALL_EVENTS
    assert "[[hooks." in said


def test_inline_hooks_count_as_trusted_once_every_one_is(acm, config):
    write(config, INLINE)
    acm("setup", "codex")
    trust(config, config, lambda event, _: event != "PostToolUse")
    check = hook_check(acm, "codex")
    assert "not trusted" in check["text"] and "/hooks" in check["fix"]
    trust(config, config, lambda event, _: event == "PostToolUse")
    trusted = config.read_bytes()
    acm("setup", "codex")
    assert config.read_bytes() == trusted
    assert hook_check(acm, "codex")["state"] == "ok"


def test_trust_in_hooks_json_does_not_count_once_the_hooks_have_moved(acm, config, hooks_file):
    acm("setup", "codex")
    trust(config, hooks_file)
    write(config, f"{config.read_text()}\n{VET}")
    acm("setup", "codex")
    assert "not trusted" in hook_check(acm, "codex")["text"]


# After the first release

FIRST_EVENTS = {
    "codex": "SessionStart PreToolUse Stop PreCompact SessionEnd",
    "claude": "SessionStart PreToolUse Stop PreCompact SessionEnd StopFailure",
    "cursor": "sessionStart preToolUse stop preCompact sessionEnd",
    "gemini": "SessionStart BeforeAgent BeforeTool AfterAgent PreCompress SessionEnd",
    "copilot": "sessionStart userPromptSubmitted preToolUse agentStop preCompact sessionEnd",
}
FIRST_LOADER = (
    "import os,sys,importlib.machinery as m;e=os.path.expanduser;__file__=e(sys.argv.pop(1));"
    "sys.pycache_prefix=e('~/.cache/acm');c=m.SourceFileLoader('acm',__file__).get_code('acm');"
    "sys.pycache_prefix=None;exec(c)"
)


def set_up_as_at_first(acm, home, agent):
    """Leave an agent with the hooks of the first release. Return those of this one."""
    acm("setup", agent)
    present = hooks(home, agent)
    path = home / HOOKS[agent][0]
    content = parsed(path)
    content["hooks"] = {event: content["hooks"][event] for event in FIRST_EVENTS[agent].split()}
    for (group,) in content["hooks"].values():
        for hook in group.get("hooks", [group]):
            key = "bash" if agent == "copilot" else "command"
            python, *words = shlex.split(hook[key].removeprefix("{"))
            event = words[words.index("hook") + 1]
            start = [python, "-I", "-S", "-c", FIRST_LOADER, str(ACM)]
            hook[key] = f"{shlex.join(start)} hook {event} --harness {agent} || exit 0"
            for later in ("statusMessage", "name", "description", "powershell"):
                hook.pop(later, None)
    write(path, json.dumps(content, indent=2) + "\n")
    return present


@pytest.mark.parametrize("agent", EVENTS)
def test_doctor_notices_the_first_releases_hooks_and_its_fix_mends_them(acm, home, agent):
    present = set_up_as_at_first(acm, home, agent)
    check = hook_check(acm, agent)
    assert check["state"] != "ok" and "setup again" in check["text"]
    acm(*shlex.split(check["fix"])[1:])
    assert hooks(home, agent) == present
    assert "setup again" not in hook_check(acm, agent)["text"]


def test_doctor_notices_that_the_first_release_gave_opencode_no_plugin(acm, home):
    acm("setup", "opencode")
    (home / PLUGINS["opencode"][0]).unlink()
    acm(*shlex.split(hook_check(acm, "opencode")["fix"])[1:])
    assert hook_check(acm, "opencode")["state"] == "ok"


@pytest.mark.parametrize("agent", EVENTS)
def test_the_first_releases_lines_still_work(acm, connect, home, agent):
    set_up_as_at_first(acm, home, agent)
    acm("note", RULE, "--tier", "long")
    connect("opencode2").call("context", hold=["plan.md"])
    chat = HookedChat(acm.using(launcher=None), agent)  # through the shell, with that loader
    assert RULE in chat.told()
    chat.acm = acm
    assert "plan.md" in chat.edit("plan.md")
    assert [chat.told(moment) for moment in ("stop", "compact", "end")] == ["", "", ""]


def test_a_limit_in_the_first_releases_store_is_still_known(acm, standin, state):
    state.mkdir()
    shutil.copy(TESTS / "stores/1/memory.sqlite3", state)
    now = int(time.time())
    rows = ("codex", now - 60, now + 7200, "claude", now - 7200, now - 60)
    sql(state, "INSERT INTO limits VALUES (?, ?, ?), (?, ?, ?)", *rows)
    (limit,) = acm.json("usage")["usage"]
    resets = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now + 7200))
    assert (limit["agent"], limit["used"], limit["resets"]) == ("codex", 100, resets)
    standin("codex")
    standin("claude")
    assert acm.json("delegate", "auto", "Write plan.md")["jobs"][0]["agent"] == "claude"


# The server's instructions


@pytest.mark.parametrize("agent", ["claude", "gemini", "copilot", "opencode", "kilo", "pi"])
def test_a_model_is_spared_the_routine_calls_only_where_the_hooks_run(acm, connect, agent):
    acm("setup", agent)
    assert not asks_for_routine_calls(connect(agent))
    acm("setup", agent, "--no-hooks")
    assert asks_for_routine_calls(connect(agent))


def test_one_agents_hooks_spare_no_other_agent_in_either_protocol(acm, connect):
    acm("setup", "claude", "vscode")
    assert not asks_for_routine_calls(connect("claude", protocol=STATELESS))
    assert all(asks_for_routine_calls(connect(agent)) for agent in ("gemini", "vscode", None))


def test_the_first_releases_hooks_bring_no_news_and_so_spare_nothing(acm, connect, home):
    set_up_as_at_first(acm, home, "claude")
    assert asks_for_routine_calls(connect("claude"))


def test_hooks_that_claude_is_told_not_to_run_spare_nothing(acm, connect, settings):
    acm("setup", "claude")
    write(settings, json.dumps(parsed(settings) | {"disableAllHooks": True}))
    assert asks_for_routine_calls(connect("claude"))


@pytest.mark.parametrize("text", ["", INLINE], ids=["hooks.json", "inline"])
def test_codex_is_spared_once_the_user_trusts_the_hooks(acm, config, connect, hooks_file, text):
    write(config, text)
    acm("setup", "codex")
    assert asks_for_routine_calls(connect("codex"))
    trust(config, config if text else hooks_file)
    assert not asks_for_routine_calls(connect("codex"))


def test_codex_is_not_spared_by_trust_in_the_users_own_hooks(acm, config, connect):
    write(config, VET.replace("PreToolUse", "SessionStart") + VET.replace("Pre", "Post"))
    acm("setup", "codex")
    trust(config, config, lambda _, group: not is_acms(group))
    assert asks_for_routine_calls(connect("codex"))


# Plugins

PLUGINS = {  # the file in the home, and the file in a project
    "opencode": (".config/opencode/plugins/acm.js", ".opencode/plugins/acm.js"),
    "kilo": (".config/kilo/plugins/acm.js", ".kilo/plugins/acm.js"),
    "pi": (".pi/agent/extensions/acm.js", ".pi/extensions/acm.js"),
}


@pytest.mark.parametrize("agent", PLUGINS)
def test_a_plugin_is_written_beside_the_users_own_and_removed(acm, home, project, agent):
    plugin = home / PLUGINS[agent][0]
    write(plugin.with_name("mine.js"), "export default {}\n")
    before = traces(home)
    acm("setup", agent)
    command = json.loads(re.search(r"COMMAND = (.*)", plugin.read_text())[1])
    assert command[command.index("--harness") + 1] == agent
    acm("note", RULE, "--tier", "long")
    start = [word.replace("EVENT", "start") for word in command]
    given = json.dumps({"session_id": "ses_1", "cwd": str(project)})
    assert RULE in subprocess.run(start, input=given, capture_output=True, text=True).stdout
    assert {file["state"] for file in acm.json("setup", agent)["files"]} == {"unchanged"}
    acm("setup", agent, "--remove")
    assert traces(home) == before


@pytest.mark.parametrize("agent", PLUGINS)
def test_a_projects_plugin_has_no_path_of_this_machine_and_goes_with_no_hooks(
    acm, project, sandbox, agent
):
    plugin = project / PLUGINS[agent][1]
    acm("setup", agent, "--scope", "project")
    assert [path for path in (sandbox.root, ACM) if str(path) in plugin.read_text()] == []
    acm("setup", agent, "--scope", "project", "--no-hooks")
    assert not plugin.exists()
    assert plugin.parent.exists() == (agent == "pi")  # whose approvals are no hook
