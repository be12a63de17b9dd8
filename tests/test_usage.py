"""Usage limits: what acm knows of them, when it warns the user, and whom it then gives the work."""

import json
import re
import shlex
import subprocess
import time

import pytest

from support import standin as do
from support.chats import HOUR, ClaudeChat, CodexChat
from support.faults import UNPRIVILEGED, under
from support.hooks import HookedChat
from support.jobs import Boss
from support.reading import gemini_chat
from support.repos import make_repo, snapshot
from support.settings import hooks, parsed, pretend_installed

FIVE_HOURS, WEEK = 300, 10080  # minutes
DAY = 24 * HOUR
TURN = {"user": "Book the ryokan", "assistant": "Looking."}
LIMIT = (do.stderr("You've hit your usage limit"), do.exit(1))


def hence(seconds):
    return int(time.time() + seconds)


def stamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def clock(seconds):
    return time.strftime("%H:%M", time.gmtime(seconds))


def window(used, minutes=FIVE_HOURS, resets=None):
    """Return one window as Codex writes it."""
    resets = resets or hence(3 * DAY if minutes == WEEK else 2 * HOUR)
    return {"used_percent": used, "window_minutes": minutes, "resets_at": resets}


class MeteredChat(CodexChat):
    """A Codex chat whose turns may have "windows", and whose limit lasts until `resets`."""

    def __init__(self, folder, *windows, ending="done", ago=600, resets=None, **limits):
        moment = time.gmtime(resets or hence(2 * HOUR))
        when = time.strftime("%b %dth, %Y %I:%M %p", moment)
        self.LIMIT = f"You’ve hit your usage limit. Upgrade to Pro or try again at {when}."
        self.limits = {"limit_id": "codex", **limits}
        super().__init__(folder, [TURN | {"windows": windows}], ending, at=hence(-ago))

    def goes_on(self, *windows, ending="done", at=None):
        self.add([TURN | {"windows": windows, "at": at or self.clock + 10}], ending)

    def actions(self, turn):
        if turn["windows"]:
            slots = dict(zip(("primary", "secondary"), turn["windows"]))
            yield self.event("token_count", info=None, rate_limits=self.limits | slots)


def shares(acm):
    """Return what `acm usage` has, as {(agent, minutes): used}."""
    windows = acm.json("usage").get("usage", [])
    found = {(one["agent"], one.get("minutes")): one["used"] for one in windows}
    assert len(found) == len(windows)
    return found


def after(acm, seconds):
    """Return a command line whose clock is ahead."""
    return under(acm, f"import time\nnow = time.time\ntime.time = lambda: now() + {seconds}")


def status_line(acm, home, chat, used=None, resets=None):
    """Return what Claude Code's status line shows, given the share used of its five hours."""
    line = parsed(home / ".claude/settings.json")["statusLine"]["command"]
    fields = {"session_id": chat.id, "transcript_path": str(chat.path), "cwd": str(chat.folder)}
    if used is not None:
        fields["rate_limits"] = {
            "five_hour": {"used_percentage": used, "resets_at": resets or hence(2 * HOUR)},
            "seven_day": {"used_percentage": 31, "resets_at": hence(3 * DAY)},
        }
    done = HookedChat(acm, "claude").run(line, json.dumps(fields).encode())
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def shown(acm, chat, moment="stop", **fields):
    """Return what the user of a chat sees from a hook. The model must hear nothing of it."""
    agent = "claude" if isinstance(chat, ClaudeChat) else "codex"
    hooked = HookedChat(acm, agent, chat.id, chat.path)
    assert hooked.told(moment, **fields) == ""
    return hooked.shown


def command_in(warning):
    return re.search(r"(?:acm|python3 .*) resume .*", warning)[0]


@pytest.fixture
def hooked(acm):
    acm("setup", "codex", "claude", "--statusline")


@pytest.fixture
def boss(acm):
    return Boss(acm)


# acm usage


def test_each_window_has_its_share_its_reset_and_its_age(acm, project):
    soon, later = hence(2 * HOUR), hence(3 * DAY)
    chat = MeteredChat(project, window(42.5, resets=soon), window(31.0, WEEK, later))
    seen = stamp(chat.clock)
    assert acm.json("usage")["usage"] == [
        {"agent": "codex", "minutes": FIVE_HOURS, "used": 42.5, "resets": stamp(soon), "at": seen},
        {"agent": "codex", "minutes": WEEK, "used": 31, "resets": stamp(later), "at": seen},
    ]


def test_the_bars_are_aligned_in_proportion_and_within_80_columns(acm, home, project):
    pretend_installed(home)
    soon = hence(HOUR)
    MeteredChat(project, window(50.0, resets=soon), window(0.0, WEEK, hence(7 * DAY)), ago=630)
    ClaudeChat(project, [TURN], "limit", at=hence(-3 * HOUR - 60))
    lines = acm("usage").splitlines()
    assert max(map(len, lines)) <= 80
    rows = {tuple(line.split()[:2]): line for line in lines if re.search("[█░]", line)}
    bars = {name: re.search("[█░]+", row) for name, row in rows.items()}
    assert len({bar.span() for bar in bars.values()}) == 1
    assert {name: bar[0].count("█") / len(bar[0]) for name, bar in bars.items()} == {
        ("codex", "5h"): 0.5,
        ("codex", "7d"): 0,
        ("claude", "5h"): 1,
    }
    assert re.search(rf" 50%.*{clock(soon)}.* 10m ago", rows["codex", "5h"])
    assert re.search(r" 100%.* 3h ago", rows["claude", "5h"])


def test_a_reset_that_is_far_off_has_its_year(acm, project):
    resets = hence(400 * DAY)
    MeteredChat(project, window(42.0, resets=resets))
    assert time.strftime("resets %Y-%m-%d", time.gmtime(resets)) in acm("usage")


def test_a_reset_is_shown_in_the_users_own_time(acm, project):
    resets = hence(2 * HOUR)
    MeteredChat(project, window(42.0, resets=resets))
    assert clock(resets + 9 * HOUR) in acm.using(env={"TZ": "JST-9"}, launcher=None)("usage")


def test_with_no_figures_it_says_so_and_how_to_get_claudes(acm, home):
    assert "usage" not in acm.json("usage")
    assert acm("usage").strip() and "--statusline" not in acm("usage")
    pretend_installed(home, "claude")
    assert "`--statusline` to your `acm setup`" in acm("usage")
    assert "status line shows" in acm("setup", "--statusline")
    assert "--statusline" not in acm("usage")


def test_bare_acm_shows_them_in_brief_in_a_project_and_outside(acm, home, hooked, project):
    MeteredChat(project, window(92.0), window(31.0, WEEK))
    for folder in (project, home):
        assert re.search(r"codex.*5h 92%.*7d 31%", acm.using(cwd=folder)())


# Where the figures come from


def test_codexs_newest_figures_count_whichever_project_they_are_from(acm, home, project, tmp_path):
    MeteredChat(project, window(20.0), ago=900)
    elsewhere = MeteredChat(make_repo(tmp_path / "other"), window(30.0), ago=800)
    elsewhere.goes_on(window(40.0))
    MeteredChat(project, ago=60)  # the latest chat has none
    assert shares(acm) == {("codex", FIVE_HOURS): 40}
    elsewhere.goes_on(window(55.0))
    assert shares(acm.using(cwd=home)) == {("codex", FIVE_HOURS): 55}


def test_a_window_is_known_by_its_length_and_a_models_own_is_not_the_accounts(acm, project):
    MeteredChat(project, window(31.0, WEEK))
    MeteredChat(project, window(99.0, WEEK), ago=60, limit_id="codex_spark")
    assert shares(acm) == {("codex", WEEK): 31}


def test_a_workers_stream_gives_fractions(acm, boss, standin):
    windows = {
        "five_hour": {"utilization": 0.57, "resetsAt": hence(HOUR)},
        "seven_day": {"utilization": 0, "resetsAt": hence(DAY)},
    }
    info = {"status": "allowed", "rateLimitType": "five_hour", "unifiedWindows": windows}
    event = {"type": "rate_limit_event", "rate_limit_info": info}
    standin("claude", do.emit(event), do.say("Done."))
    assert boss.run("claude")["state"] == "done"
    assert shares(acm) == {("claude", FIVE_HOURS): 57, ("claude", WEEK): 0}


def test_a_limit_message_counts_as_all_used_until_the_time_that_it_names(acm, project, tmp_path):
    claude = ClaudeChat(make_repo(tmp_path / "other"), [TURN], "limit")
    resets = hence(DAY) // 60 * 60
    MeteredChat(project, ending="limit", resets=resets)
    assert {one["agent"]: (one["used"], one["resets"]) for one in acm.json("usage")["usage"]} == {
        "claude": (100, stamp(claude.resets)),
        "codex": (100, stamp(resets)),
    }


def test_a_limit_that_has_both_a_figure_and_a_message_is_shown_once(acm, project):
    MeteredChat(project, window(100.0), window(31.0, WEEK), ending="limit")
    assert shares(acm) == {("codex", FIVE_HOURS): 100, ("codex", WEEK): 31}


def test_claudes_status_line_gives_its_figures_and_shows_every_agents(acm, home, hooked, project):
    chat = ClaudeChat(project, [TURN], at=hence(-60))
    assert status_line(acm, home, chat) == ""  # before the first answer
    MeteredChat(project, window(12.0))
    acm("usage")
    (line,) = status_line(acm, home, chat, 42).splitlines()
    assert re.search(r"claude 5h 42%, 7d 31%", line) and "codex 5h 12%" in line
    assert shares(acm) == {
        ("claude", FIVE_HOURS): 42,
        ("claude", WEEK): 31,
        ("codex", FIVE_HOURS): 12,
    }


def test_an_idle_chats_status_line_does_not_bring_back_its_old_figure(acm, home, hooked, project):
    status_line(acm, home, ClaudeChat(project, [TURN], at=hence(-60)), 70)
    assert "70%" in status_line(acm, home, ClaudeChat(project, [TURN]), 20)
    assert shares(acm)["claude", FIVE_HOURS] == 70


def test_an_old_figure_does_not_lift_a_limit_when_its_chats_file_is_touched(
    acm, home, hooked, project
):
    idle = ClaudeChat(project, [TURN])
    stopped = ClaudeChat(project, [TURN], "limit", at=hence(-600))
    resets = stopped.resets
    status_line(acm, home, stopped, 100, resets)
    idle.path.touch()  # as by a slash command, which asks the model nothing
    status_line(acm, home, idle, 20, resets)
    assert shares(acm)["claude", FIVE_HOURS] == 100


# How long they hold


def test_a_window_is_unknown_once_it_has_reset(acm, project):
    MeteredChat(project, window(100.0), window(31.0, WEEK), ending="limit")
    ClaudeChat(project, [TURN], "limit")
    assert len(shares(acm)) == 3
    assert shares(after(acm, 3 * HOUR)) == {("codex", WEEK): 31, ("claude", FIVE_HOURS): 100}
    assert shares(after(acm, 4 * DAY)) == {}


def test_a_limit_stays_known_after_its_chat_was_continued_or_deleted(acm, connect, project):
    stopped = ClaudeChat(project, [TURN], "limit")
    codex = connect("codex")
    codex.call("resume", chat=stopped.id)
    assert [one["agent"] for one in connect("gemini").call("context")["limited"]] == ["claude"]
    assert shares(acm) == {("claude", FIVE_HOURS): 100}
    stopped.path.unlink()
    assert shares(acm) == {("claude", FIVE_HOURS): 100}


def test_a_limit_is_over_once_the_agent_has_worked_again(acm, project):
    ClaudeChat(project, [TURN], "limit")
    assert shares(acm) == {("claude", FIVE_HOURS): 100}
    ClaudeChat(project, [TURN], at=hence(-60))
    assert shares(acm) == {}


@pytest.mark.parametrize("is_known", [True, False])
def test_a_turn_that_began_just_after_a_limit_ends_it(acm, project, is_known):
    stopped = ClaudeChat(project, [TURN], "limit", at=hence(-120))
    if is_known:
        assert shares(acm) == {("claude", FIVE_HOURS): 100}
    ClaudeChat(project, [TURN], at=stopped.clock + 10)
    assert shares(acm) == {}


def test_a_turn_that_was_under_way_at_a_limit_does_not_end_it(acm, project):
    stopped = ClaudeChat(project, [TURN], "limit", at=hence(-120))
    steps = [{"run": "make", "output": "ok"}] * 20
    under_way = ClaudeChat(project, [TURN | {"actions": steps}], at=stopped.clock - 0.2)
    assert under_way.clock > stopped.clock
    assert shares(acm) == {("claude", FIVE_HOURS): 100}


# Odd figures, and a store that cannot be written


@pytest.mark.parametrize(
    "odd",
    [
        pytest.param("full", id="no-object"),
        pytest.param(window(None), id="no-share"),
        pytest.param(window("most"), id="text"),
        pytest.param(window(True), id="true"),
        pytest.param(window(-5), id="negative"),
        pytest.param(window(float("nan")), id="nan"),
        pytest.param(window(float("inf")), id="infinite"),
        pytest.param(window(50, minutes="five hours"), id="length-in-words"),
        pytest.param(window(50, minutes=10**30), id="endless"),
    ],
)
def test_a_figure_that_makes_no_sense_is_left_out_and_the_other_kept(acm, project, odd):
    MeteredChat(project, odd, window(31.0, WEEK))
    assert shares(acm) == {("codex", WEEK): 31}


def test_a_share_over_100_and_a_reset_that_is_no_time_still_make_a_row(acm, project):
    MeteredChat(project, window(250.0, resets=10**30), window(31.0, WEEK, "soon"))
    assert shares(acm) == {("codex", FIVE_HOURS): 100, ("codex", WEEK): 31}
    assert [line.count("unknown") for line in acm("usage").splitlines()] == [1, 1]


def test_a_half_written_record_leaves_the_figure_before_it(acm, project):
    chat = MeteredChat(project, window(42.0))
    with chat.path.open("ab") as file:
        file.write(b'{"type":"event_msg","payload":{"type":"token_count","rate_limits":{"pri\xff')
    assert shares(acm) == {("codex", FIVE_HOURS): 42}


def test_a_figure_from_a_clock_that_was_ahead_does_not_hide_the_later_ones(acm, project):
    resets = hence(2 * HOUR)
    chat = MeteredChat(project, window(10.0, resets=resets), ago=-DAY)
    acm("usage")
    chat.goes_on(window(95.0, resets=resets), at=time.time())
    assert shares(acm) == {("codex", FIVE_HOURS): 95}


def test_a_read_only_store_gives_what_it_kept_and_the_newest_figures(acm, project, state):
    gone = ClaudeChat(project, [TURN], "limit")
    chat = MeteredChat(project, window(42.0))
    acm("usage")
    gone.path.unlink()
    chat.goes_on(window(60.0))
    for path in [*state.rglob("*"), state]:
        path.chmod(0o500 if path.is_dir() else 0o400)
    before = snapshot(state)
    found = shares(under(acm, UNPRIVILEGED))
    assert snapshot(state) == before
    for path in [state, *state.rglob("*")]:
        path.chmod(0o700)
    assert found == {("claude", FIVE_HOURS): 100, ("codex", FIVE_HOURS): 60}


# Warnings


def test_the_user_is_warned_once_at_90_percent_and_once_at_the_limit(acm, hooked, project, standin):
    standin("claude")
    resets = hence(2 * HOUR)
    chat = MeteredChat(project, window(89.0, resets=resets), resets=resets)
    assert shown(acm, chat) == ""
    chat.goes_on(window(90.0, resets=resets))
    (warning,) = shown(acm, chat).splitlines()
    assert re.match(rf"acm\b.*Codex.* 90%.*5h.*{clock(resets)}.*{chat.id} --in claude", warning)
    chat.goes_on(window(97.0, resets=resets + 1))  # a reset may be told a little differently
    other = MeteredChat(project, window(98.0, resets=resets), ago=575)
    assert shown(acm, chat, "prompt") + shown(acm, chat) + shown(acm, other) == ""
    chat.goes_on(window(100.0, resets=resets), ending="limit", at=time.time())
    (warning,) = shown(acm, chat, "prompt").splitlines()  # no hook runs at Codex's limit
    assert re.match(rf"acm\b.*Codex.*limit.*{clock(resets)}.*{chat.id} --in claude", warning)
    assert shown(acm, chat, "prompt") == ""


@pytest.mark.parametrize("is_since_limit", [True, False])
def test_the_warning_leads_to_a_chat_that_has_gone_on_since_the_limit(
    acm, connect, hooked, project, standin, is_since_limit
):
    standin("claude")
    chat = MeteredChat(project, window(100.0), ending="limit")
    sequel = connect("claude")
    sequel.call("resume", chat=chat.id)
    MeteredChat(project, window(100.0), ending="limit", ago=-1)  # another, which stopped later
    acm("usage")
    if not is_since_limit:
        chat.goes_on(window(100.0), ending="limit", at=time.time() + 1)
    back = HookedChat(acm, "codex", chat.id, chat.path)
    back.told("prompt")
    warning = back.shown
    assert (f"claude --resume {sequel.chat}" in warning) == is_since_limit
    assert (f"{chat.id} --in claude" in warning) != is_since_limit


def test_the_week_has_a_warning_of_its_own(acm, hooked, project):
    chat = MeteredChat(project, window(92.0), window(31.0, WEEK))
    assert "5h" in shown(acm, chat)
    chat.goes_on(window(93.0), window(91.0, WEEK))
    assert re.search(r"91%.*7d", shown(acm, chat))
    assert shown(acm, chat) == ""


@pytest.mark.parametrize("used", [92.0, 100.0])
def test_the_next_window_is_warned_of_again(acm, hooked, project, used):
    chat = MeteredChat(project, window(used))
    assert shown(acm, chat)
    payload = json.dumps(HookedChat(acm, "codex", chat.id, chat.path).payload("Stop", {}))
    later = after(acm, 6 * HOUR)
    assert later("hook", "stop", "--harness", "codex", stdin=payload) == ""
    resets = hence(7 * HOUR)
    chat.goes_on(window(used, resets=resets), at=hence(6 * HOUR))
    assert clock(resets) in later("hook", "stop", "--harness", "codex", stdin=payload)


def test_a_window_that_was_reset_early_is_warned_of_again(acm, hooked, project):
    chat = MeteredChat(project, window(92.0, WEEK, hence(4 * DAY)))
    assert "92%" in shown(acm, chat)
    chat.goes_on(window(1.0, WEEK, hence(7 * DAY)))
    assert shown(acm, chat) == ""
    chat.goes_on(window(93.0, WEEK, hence(7 * DAY)))
    assert "93%" in shown(acm, chat)


def test_nobody_is_warned_of_another_agents_limit(acm, hooked, project):
    codex = MeteredChat(project, window(92.0))
    assert shown(acm, ClaudeChat(project, [TURN])) == ""
    assert "92%" in shown(acm, codex)


def test_claude_warns_at_a_turns_end_and_at_the_limit_by_a_notification(
    acm, home, hooked, project, standin
):
    standin("codex")
    chat = ClaudeChat(project, [TURN], at=hence(-60))
    assert "resume" not in status_line(acm, home, chat, 89)
    chat.add([TURN])
    assert f"resume {chat.id} --in codex" in status_line(acm, home, chat, 92)
    assert re.match(r"acm\b.*Claude Code.* 92%.*--in codex", shown(acm, chat))
    chat.add([TURN], "limit")
    failing = HookedChat(acm, "claude", chat.id, chat.path)
    (reply,) = failing.fire("StopFailure", error="rate_limit")
    assert re.fullmatch("\x1b]9;acm\\b.*limit.*--in codex\x07", reply["terminalSequence"])
    assert failing.fire("StopFailure", error="rate_limit") == []
    assert re.search(r"(?s)100%.*--in codex", status_line(acm, home, chat, 100))


def test_a_turn_that_fails_for_another_reason_is_no_limit(acm, hooked, project):
    assert shown(acm, ClaudeChat(project, [TURN]), "StopFailure", error="server_error") == ""
    assert shares(acm) == {}


def test_copilot_warns_at_its_limit_in_a_progress_line(acm, standin):
    acm("setup", "copilot")
    standin("codex")
    chat = HookedChat(acm, "copilot")
    error = {"message": '{"message":"You have no quota left.","code":"quota_exceeded"}'}
    assert chat.fire("errorOccurred", errorContext="tool_execution", error=error) == []
    (line,) = chat.fire("errorOccurred", errorContext="model_call", error=error)
    assert line["type"] == "progress"
    assert re.match(rf"acm\b.*Copilot.*limit.*{chat.id} --in codex", line["message"])
    assert chat.fire("errorOccurred", errorContext="model_call", error=error) == []


def test_gemini_warns_when_the_user_stops_at_its_limit(acm, project, standin):
    acm("setup", "gemini")
    standin("codex")
    asked = {"type": "user", "content": [{"text": "Book the ryokan"}]}
    refused = {"type": "error", "content": "[API Error: You have exhausted your daily quota.]"}
    chat = HookedChat(acm, "gemini", gemini_chat(project, asked, refused))
    assert chat.told("stop", prompt_response="[no response text]") == ""
    assert re.match(rf"acm\b.*Gemini.*limit.*{chat.id} --in codex", chat.shown)


def test_opencodes_plugin_is_given_a_line_to_show_at_its_limit(acm, project, standin):
    standin("codex")
    stop = {"session_id": "ses_1", "cwd": str(project), "error": "The usage limit has been reached"}
    hook = ("hook", "stop", "--harness", "opencode")
    warning = json.loads(acm(*hook, stdin=json.dumps(stop)))["systemMessage"]
    assert re.match(r"acm\b.*OpenCode.*limit.*ses_1 --in codex", warning)
    assert acm(*hook, stdin=json.dumps(stop)) == ""


def test_a_jobs_worker_does_not_use_up_the_warning(acm, boss, home, hooked, project, standin):
    chat = MeteredChat(project, window(92.0))
    worker = HookedChat(acm, "codex", transcript=chat.path)
    steps = []
    for event in ("UserPromptSubmit", "Stop"):
        ((_, line),) = hooks(home, "codex")[event]
        payload = json.dumps(worker.payload(event, {}))
        steps.append(do.run(f"printf %s {shlex.quote(payload)} | {line}"))
    codex = standin("codex", *steps, do.say("Done."), chat=worker.id)
    assert boss.run("codex")["state"] == "done"
    assert [ran["output"] for ran in codex.runs[0].ran] == ["", ""]
    assert "92%" in shown(acm, chat)


def test_the_command_in_a_warning_continues_that_chat_with_the_same_store(
    acm, project, standin, tmp_path
):
    mine = acm.using(flags=("--home", tmp_path / "my store"))
    mine("setup", "codex")
    claude = standin("claude")
    chat = MeteredChat(project, window(92.0))
    CodexChat(project, [{"user": "Rent a car"}], at=hence(-60))
    command = command_in(shown(acm, chat))
    subprocess.run(["sh", "-c", command], cwd=project, stdin=subprocess.DEVNULL, check=True)
    prompt = claude.runs[0].argv[-1]
    assert "Book the ryokan" in prompt and "Rent a car" not in prompt
    assert "continued" in json.dumps(mine.json("context", "--full")["timeline"])


def test_the_warning_names_an_installed_agent_that_has_room(acm, hooked, project, sandbox, standin):
    for agent in ("codex", "claude", "copilot"):
        standin(agent)
    (sandbox.bin / "acm").symlink_to(acm.script)
    ClaudeChat(make_repo(sandbox.root / "other"), [TURN], "limit")
    chat = MeteredChat(project, window(92.0))
    assert command_in(shown(acm, chat)) == f"acm resume {chat.id} --in copilot"


def test_with_no_agent_to_go_to_the_warning_has_no_command(acm, hooked, project, standin):
    standin("codex")
    warning = shown(acm, MeteredChat(project, window(92.0)))
    assert "92%" in warning and "resume" not in warning


# At a chat's start


@pytest.mark.parametrize("agent", ["codex", "claude", "gemini", "copilot"])
def test_the_user_too_sees_that_a_stopped_chat_is_waiting(acm, project, agent):
    acm("setup", agent)
    stopped = MeteredChat(project, ending="limit")
    chat = HookedChat(acm, agent)
    assert stopped.id in chat.told()
    (line,) = chat.shown.splitlines()
    assert re.match(r"acm\b.*limit.*Book the ryokan.*continue from Codex", line)


def test_no_line_is_shown_for_a_chat_that_ended_well_or_was_continued(
    acm, connect, hooked, project
):
    def at_start():
        chat = HookedChat(acm, "claude")
        chat.told()
        return chat.shown

    stopped = MeteredChat(project)
    assert at_start() == ""
    stopped.goes_on(ending="limit")
    assert at_start()
    connect("claude").call("resume", chat=stopped.id)
    assert at_start() == ""


# Choosing an agent


def test_auto_takes_the_agent_with_most_room(acm, home, hooked, project, standin):
    standin("codex")
    standin("claude")
    boss = Boss(acm, "gemini")
    codex = MeteredChat(project, window(20.0), window(30.0, WEEK))
    status_line(acm, home, ClaudeChat(project, [TURN]), 60)
    assert boss.run("auto")["agent"] == "codex"
    codex.goes_on(window(20.0), window(80.0, WEEK))
    assert acm.json("delegate", "auto", "Write plan.md")["jobs"][0]["agent"] == "claude"


def test_auto_follows_the_users_fallback_unless_that_is_nearly_out(acm, boss, project, standin):
    standin("codex")
    standin("gemini")
    acm("config", "fallback", "codex")
    codex = MeteredChat(project, window(80.0))
    assert boss.run("auto")["agent"] == "codex"
    codex.goes_on(window(95.0))
    assert boss.run("auto")["agent"] == "gemini"


def test_auto_gives_a_read_only_task_to_an_agent_that_can_keep_to_it(acm, boss, standin):
    standin("cursor")
    standin("claude")
    acm("config", "fallback", "cursor")
    assert boss.run("auto", read_only=True)["agent"] == "claude"


def test_auto_starts_nothing_when_all_are_out_and_says_until_when(boss, project, standin):
    codex = standin("codex")
    resets = hence(2 * HOUR)
    MeteredChat(project, window(100.0, resets=resets), ending="limit", resets=resets)
    tasks = [{"to": "auto", "task": "Write plan.md"}]
    message = boss.error("delegate", summary="Plan", tasks=tasks)["message"]
    assert re.search(rf"codex.*{clock(resets)}", message)
    assert codex.runs == []


def test_auto_is_offered_to_the_model_and_takes_no_model_name(boss, standin):
    codex = standin("codex")
    assert "auto" in json.dumps(boss.tools()["delegate"])
    tasks = [{"to": "auto", "task": "Write plan.md", "model": "gpt-6"}]
    assert boss.error("delegate", summary="Plan", tasks=tasks)["error"] == "bad_argument"
    assert codex.runs == []


def test_a_fallback_that_is_out_in_another_project_is_skipped(boss, standin, tmp_path):
    standin("gemini", *LIMIT)
    spent = [standin("codex"), standin("claude")]
    standin("copilot")
    other = make_repo(tmp_path / "other")
    MeteredChat(other, window(12.0), window(100.0, WEEK))
    ClaudeChat(other, [TURN], "limit")
    job = boss.run("gemini", fallback=["codex", "claude", "copilot"])
    assert (job["state"], job["agent"]) == ("done", "copilot")
    assert [worker.runs for worker in spent] == [[], []]


def test_a_fallback_whose_limit_has_reset_takes_over(boss, project, standin):
    standin("gemini", *LIMIT)
    standin("claude")
    ClaudeChat(project, [TURN], "limit", at=hence(-6 * HOUR))
    assert boss.run("gemini", fallback=["claude"])["agent"] == "claude"
