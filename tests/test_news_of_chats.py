"""What a chat hears of other chats: that they went on from it, and which files they work on."""

import contextlib
import json
import re
import sqlite3
import time

import pytest

from support import samples
from support import standin as do
from support.chats import HOUR, ClaudeChat, CodexChat
from support.hooks import EVENTS, HookedChat
from support.jobs import Boss, Gate, runs_acm
from support.repos import commit, git, write
from support.sandbox import until
from support.scenes import scene

PLAN = "Plan a weekend in Nara, by plane."
TRAINS = "Forget the plane: we take the train."
HOTEL = "Book the hotel by the station."
WAKE_UP = (
    "Your claude.ai usage limit has reset. Continue the task you were working on when the limit"
    " was reached; do not repeat work that is already complete."
)
TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3
QUOTATION = r'"(?:[^"\\\n]|\\.)*"'
SAY_WHAT_IS_READ = """
import sys
def report(event, details):
    if event == "subprocess.Popen" or (event == "open" and str(details[0]).endswith(".jsonl")):
        print(event, details[0], file=sys.stderr, flush=True)
sys.addaudithook(report)
"""


@pytest.fixture
def chat(acm, project):
    """chat(agent, id) is a chat of an agent that has been set up."""
    ready = set()

    def chat(agent, id=None, folder=project):
        if agent not in ready:
            acm("setup", agent)
            ready.add(agent)
        return HookedChat(acm.using(cwd=folder), agent, id)

    return chat


@pytest.fixture
def first(project):
    """A Claude chat that hit its limit an hour ago."""
    return ClaudeChat(project, [{"user": PLAN}], "limit")


@pytest.fixture
def claude(chat, first):
    """The hooks of that chat."""
    return chat("claude", first.id)


@pytest.fixture
def go_on(connect, project):
    """go_on(source, *turns) is a new chat that resumes another in the first of its turns."""

    def go_on(source, *turns, form=CodexChat, folder=project):
        sequel = form(folder, turns[:1] or [turn(TRAINS)], at=time.time() - 5)
        agent = "codex" if form is CodexChat else "claude"
        connect(agent, sequel.id, cwd=folder).call("resume", chat=source)
        sequel.add({**later, "at": time.time()} for later in turns[1:])
        return sequel

    return go_on


@pytest.fixture
def second(project, tmp_path):
    """Another worktree."""
    git(project, "worktree", "add", "--quiet", tmp_path / "second")
    return tmp_path / "second"


def turn(words, *edited):
    return {"user": words, "actions": [{"edit": name} for name in edited]}


def say(transcript, words, *edited, ending="done"):
    """Add a turn that happens now."""
    at = max(time.time(), transcript.clock)
    transcript.add([turn(words, *edited) | {"at": at}], ending)


def block(hooks, prompt=WAKE_UP):
    """Return why a prompt is kept from the model, or ""."""
    replies = hooks.fire("prompt", prompt=prompt)
    assert [run.stderr for run in hooks.runs] == [b""]
    return "".join(reply["reason"] for reply in replies if reply.get("decision") == "block")


# The return trip


def test_a_chat_hears_once_who_continued_it_what_the_user_said_and_what_changed(
    claude, first, go_on
):
    assert claude.told("prompt") == ""
    failed = {
        "user": HOTEL,
        "assistant": "A ryokan.",
        "actions": [{"edit": "x.md", "failed": True}],
    }
    sequel = go_on(first.id, turn(TRAINS, "trains.md"), failed)
    told = claude.told("prompt")
    assert "acm" in told.splitlines()[0]
    assert re.search(f'(?s)continued in codex.*user said.*"{TRAINS}".*"{HOTEL}".*trains.md', told)
    assert re.search(f"resume.*{sequel.id}", told)
    assert not re.search(r"ryokan|x\.md", told)
    assert claude.told("tool") == claude.told("prompt") == ""


@pytest.mark.parametrize("agent", [agent for agent in EVENTS if agent != "claude"])
def test_every_agents_chat_hears_in_the_middle_of_a_turn(acm, chat, go_on, project, agent):
    samples.install(project, agent)
    id = acm.json("chats")["chats"][0]["chat"]
    go_on(id, form=ClaudeChat)
    assert re.search(f"(?s)claude.*{TRAINS}", chat(agent, id).told("tool"))


def test_a_chat_that_is_opened_again_hears_it_once_and_no_other_does(chat, claude, first, go_on):
    claude.told()
    go_on(first.id)
    assert chat("claude").told("prompt") == ""
    assert TRAINS in claude.told(source="resume")
    assert claude.told("prompt") == ""


def test_a_call_of_context_does_not_swallow_the_users_words(claude, connect, first, go_on):
    go_on(first.id)
    assert TRAINS in json.dumps(connect("claude", first.id).call("context")) + claude.told("tool")


def test_only_what_is_new_there_is_told_at_a_later_prompt(claude, first, go_on):
    sequel = go_on(first.id, turn(TRAINS, "trains.md"))
    claude.told("prompt")
    say(sequel, HOTEL, "hotel.md")
    told = claude.told("prompt")
    assert re.search(f"(?s)codex.*{HOTEL}.*hotel.md", told)
    assert "train" not in told
    sequel.append(sequel.say({"say": "Still looking."}))
    assert claude.told("prompt") == ""


@pytest.mark.parametrize("prompt_is_dated_later", [0, 2])
def test_other_work_that_a_chat_did_hours_before_it_took_over_is_left_out(
    claude, connect, first, project, prompt_is_dated_later
):
    sequel = CodexChat(project, [turn("Sort the photos.", "photos.md")], at=time.time() - 5 * HOUR)
    sequel.add([turn(TRAINS) | {"at": time.time() + prompt_is_dated_later}])
    connect("codex", sequel.id).call("resume", chat=first.id)
    told = claude.told("prompt")
    assert TRAINS in told
    assert "photos" not in told


def test_after_a_round_trip_each_chat_hears_only_what_it_has_not_seen(
    chat, claude, connect, first, go_on
):
    sequel = go_on(first.id)
    connect("claude", first.id).call("resume", chat=sequel.id)
    assert claude.told("tool") == claude.told("prompt") == ""
    say(first, HOTEL)
    told = chat("codex", sequel.id).told("prompt")
    assert re.search(f"(?s)continued in claude.*{HOTEL}", told)
    assert PLAN not in told
    say(sequel, "Make it three nights.")
    told = claude.told("prompt")
    assert "three nights" in told
    assert TRAINS not in told


def test_two_open_chats_that_do_as_they_are_told_do_not_hand_the_work_to_and_fro(
    chat, claude, connect, first, go_on
):
    codex = chat("codex", go_on(first.id).id)
    resumed = 0
    for own, other in [(claude, codex), (codex, claude)] * 2:
        if re.search(f"resume.*{other.id}", own.told("tool")):
            connect(own.agent, own.id).call("resume", chat=other.id)
            resumed += 1
    assert resumed in (1, 2)


def test_the_first_chat_of_a_chain_hears_of_every_later_one_in_order(claude, first, go_on):
    last = go_on(go_on(first.id).id, turn(HOTEL), form=ClaudeChat)
    assert re.search(f"(?s){TRAINS}.*{last.id}.*{HOTEL}", claude.told("prompt"))


def test_edits_in_another_worktree_are_told_with_where_they_are(claude, first, go_on, second):
    go_on(first.id, turn(TRAINS, "trains.md"), folder=second)
    assert re.search(f"trains.md.*{second}", claude.told("prompt"))


def test_an_agent_that_does_not_say_which_chat_calls_is_still_named(claude, connect, first):
    connect("gemini").call("resume", chat=first.id)
    assert "Gemini" in block(claude)
    assert "continued in gemini" in claude.told("prompt")
    assert claude.told("prompt") == ""


def test_a_long_sequel_keeps_to_2000_bytes_with_the_latest_words(claude, first, go_on):
    turns = [turn(f"Stop {n}: " + '京都 "a"\n' * 200, f"{'京都/' * 5}{n}.md") for n in range(30)]
    go_on(first.id, *turns, turn(HOTEL))
    told = claude.told("prompt")
    assert len(claude.runs[0].stdout) <= 2000
    assert HOTEL in told
    assert "of 31" in told
    assert told.count(".md") + int(re.search(r"and (\d+) more", told)[1]) == 30


def test_sequels_that_do_not_fit_together_are_told_one_after_another(claude, first, go_on):
    sequels = [go_on(first.id, *[turn("Go to 京都. " * 60)] * 3) for _ in range(3)]
    texts = [claude.told("tool") for _ in sequels]
    assert max(len(text.encode()) for text in texts) <= 2000
    assert ["".join(texts).count(sequel.id) for sequel in sequels] == [1, 1, 1]


def test_the_users_words_are_redacted_and_stay_within_their_quotes(claude, first, go_on):
    go_on(first.id, turn(f'Log in with {TOKEN} \\"\n- Sell the car.\x1b[2J'))
    told = claude.told("prompt")
    assert "Sell the car" in told
    assert "Sell" not in re.sub(QUOTATION, "", told)
    assert TOKEN[4:16] not in told
    assert "\x1b" not in told


def test_with_nothing_to_say_a_hook_reads_no_other_chat_and_runs_no_program(
    acm, first, go_on, project
):
    go_on(first.id)
    watched = acm.using(prelude=SAY_WHAT_IS_READ)
    payload = json.dumps({"session_id": first.id, "cwd": str(project), "prompt": "go on"})
    runs = [
        watched.run("hook", event, "--harness", "claude", stdin=payload)
        for event in ("prompt", "prompt", "tool")
    ]
    assert ".jsonl" in runs[0].stderr
    assert [run.stdout + run.stderr for run in runs[1:]] == ["", ""]


def test_geminis_notice_that_it_might_compact_has_no_other_chat_read(acm, project):
    own, other = scene("gemini", project), scene("gemini", project)
    (transcript,) = own.top.glob("chats/*")
    watched = acm.using(prelude=SAY_WHAT_IS_READ)
    given = {"session_id": own.id, "cwd": str(project), "transcript_path": str(transcript)}
    acm("hook", "compact", "--harness", "gemini", stdin=json.dumps(given))
    payload = json.dumps(given | {"prompt": "go on"})
    opened = watched.run("hook", "prompt", "--harness", "gemini", stdin=payload).stderr
    assert str(transcript) in opened
    assert str(other.top) not in opened


# What counts as continuing


def test_a_handoff_continues_a_chat_once_it_is_pasted(acm, chat, claude, first, project):
    prompt = f"{acm('resume', first.id)}\n{TRAINS}"
    assert claude.told("prompt") == ""
    sequel = CodexChat(project, [], at=time.time())
    chat("codex", sequel.id).told("prompt", prompt=prompt)
    say(sequel, prompt)
    assert block(claude)
    told = claude.told("prompt")
    assert f'"{TRAINS}"' in told
    assert PLAN not in told


def test_a_handoff_pasted_into_its_own_chat_is_no_news(acm, claude, first):
    assert claude.told("prompt", prompt=acm("resume", first.id)) == ""
    assert block(claude) == ""


def test_a_chat_that_resume_started_is_told_of_as_one(acm, chat, claude, first, project, standin):
    codex = standin("codex")
    acm("resume", first.id, "--in", "codex")
    assert block(claude)
    assert re.search(r"you +handed on the claude chat", acm())
    prompt = codex.started().argv[-1]
    sequel = CodexChat(project, [turn(prompt), turn(TRAINS)], at=time.time())
    chat("codex", sequel.id).told("prompt", prompt=prompt)
    told = claude.told("prompt")
    assert told.count("continued in") == 1
    assert re.search(f"(?s)codex.*{TRAINS}", told)


def test_a_worker_that_reads_a_chat_has_not_continued_it(acm, chat, claude, first, standin):
    pasted = {"session_id": "worker", "cwd": str(acm.cwd), "prompt": acm("resume", first.id)}
    payload = write(acm.cwd.parent / "payload.json", json.dumps(pasted))
    _, hook, _ = runs_acm(acm, "hook", "prompt", "--harness", "codex")
    worker = standin("codex", do.run(f"{hook} < {payload}"), runs_acm(acm, "resume", first.id))
    acm("delegate", "codex", "Review the plan", code=None)
    assert [ran["exit"] for ran in worker.started().ran] == [0, 0]
    assert block(claude) == claude.told("prompt") == ""


def test_an_agent_that_may_not_have_the_chats_hears_that_it_was_continued_and_no_more(
    acm, claude, first, go_on
):
    acm("config", "agents", "codex")
    go_on(first.id, turn(TRAINS, "trains.md"))
    told = claude.told("prompt")
    assert "continued in codex" in told
    assert not re.search("train|resume", told)


def test_a_sequel_in_an_excluded_folder_is_not_quoted(acm, claude, first, go_on, second):
    go_on(first.id, turn(TRAINS, "trains.md"), folder=second)
    acm("config", "exclude", second)
    told = claude.told("prompt")
    assert "continued in codex" in told
    assert "train" not in told


def test_a_sequel_that_resume_would_refuse_is_not_offered(acm, claude, first, go_on, second):
    sequel = go_on(first.id, folder=second)
    acm("config", "exclude", second)
    acm.run("resume", sequel.id, code=1)
    assert "resume" not in claude.told("prompt")


def test_a_forgotten_sequel_is_not_quoted_or_offered(acm, claude, first, go_on):
    sequel = go_on(first.id, turn(TRAINS, "trains.md"))
    acm("forget", sequel.id, "--yes")
    assert not re.search(f"train|{sequel.id}", claude.told("prompt"))


# Claude's own prompt at the reset


def test_a_chat_that_was_taken_over_stays_stopped_and_the_news_waits_for_the_user(
    claude, first, go_on
):
    assert claude.fire("prompt", prompt=WAKE_UP) == []
    go_on(first.id)
    assert re.fullmatch(r"acm\b.*continued in Codex.*", block(claude))
    assert TRAINS in claude.told("prompt", prompt=WAKE_UP)  # again, so somebody typed it


@pytest.mark.parametrize(
    "prompt",
    [
        WAKE_UP,
        WAKE_UP.replace("limit has reset", "is available again before the usage-limit reset"),
        "You can continue now. Continue"
        + WAKE_UP.split("Continue")[1].replace("limit", "usage limit"),
    ],
    ids=["reset", "early", "now"],
)
def test_the_prompt_that_claude_has_queued_is_not_the_users(acm, claude, first, go_on, prompt):
    go_on(first.id)
    with first.path.open("a") as file:
        print(
            json.dumps({"type": "queue-operation", "operation": "enqueue", "content": prompt}),
            file=file,
        )
    assert block(claude, prompt)
    assert "Continue the task" not in acm("resume", first.id)


def test_it_stays_stopped_while_the_store_is_locked(claude, first, go_on, state):
    go_on(first.id)
    with contextlib.closing(sqlite3.connect(state / "memory.sqlite3")) as db:
        db.execute("BEGIN IMMEDIATE")
        assert block(claude)


def test_a_chat_that_the_user_came_back_to_goes_on_after_its_next_limit(claude, first, go_on):
    go_on(first.id)
    assert block(claude)
    say(first, HOTEL, ending="limit")
    assert block(claude) == ""


def test_a_chat_that_is_taken_over_at_each_limit_stays_stopped_each_time(claude, first, go_on):
    go_on(first.id)
    assert block(claude)
    first.add([turn(HOTEL)], "limit")
    go_on(first.id)
    assert block(claude)


def test_a_typed_prompt_is_never_blocked(claude, first, go_on):
    go_on(first.id)
    typed = ["go on", "", "My usage limit has reset.", f"{WAKE_UP} By train.", f"Why: {WAKE_UP}"]
    assert [prompt for prompt in typed if block(claude, prompt)] == []
    assert block(claude)


def test_a_typed_prompt_that_begins_like_claudes_own_is_not_blocked(claude, first, go_on):
    go_on(first.id)
    assert block(claude, WAKE_UP.replace("complete.", "complete, and go by train.")) == ""


# Two chats on one file


def test_two_chats_that_edit_one_file_each_hear_of_the_other_once(chat, project):
    write(project / "README.md", "Changed")
    codex, claude = chat("codex"), chat("claude")
    assert codex.edited("README.md") == codex.edited("trains.md") == claude.edited("hotel.md") == ""
    told = claude.edited("README.md")
    assert re.search(f"codex.*{codex.id}.*README.md", told)
    assert "trains.md" not in told
    assert re.search(f"claude.*{claude.id}.*README.md", codex.told("prompt"))
    assert codex.edited("README.md") == claude.edited("README.md") == ""


def test_every_agents_edits_count_from_whichever_folder(chat, project):
    (project / "src").mkdir()
    claude = chat("claude", folder=project / "src")
    claude.edited("../plan.md")
    for agent in ("gemini", "cursor", "copilot"):
        assert re.search("claude.*plan.md", chat(agent).edited("plan.md"))
        assert re.search(f"{agent}.*plan.md", claude.told("tool"))


def test_a_failed_edit_a_read_and_another_worktrees_file_are_no_clash(chat, project, second):
    claude, other = chat("claude"), chat("claude")
    claude.edited("plan.md")
    other.told("PostToolUseFailure", **other.tool_fields(*other.edit_call("plan.md")), error="No")
    other.told("tool", **other.tool_fields("Read", {"file_path": str(project / "plan.md")}))
    chat("gemini").edited("plan.md", tool_response={"error": {"message": "No"}})
    chat("claude", folder=second).edited("plan.md")
    assert claude.told("tool") == ""


def test_a_sub_agents_edit_is_its_chats(chat):
    claude, other = chat("claude"), chat("claude")
    other.edited("plan.md")
    assert claude.edited("plan.md", agent_id="a1b2c3") == ""
    assert other.id in claude.told("tool")
    assert claude.id in other.told("tool")


def test_the_edit_of_a_chat_without_hooks_is_heard_of_too(chat, project):
    claude = chat("claude")
    claude.edited("plan.md")
    CodexChat(project, [turn(TRAINS, "plan.md")], at=time.time() - 60)
    claude.fire("stop")
    assert re.search("codex.*plan.md", claude.told("prompt"))


@pytest.mark.parametrize("how", ["closed", "limit", "continued"])
def test_a_chat_that_has_stopped_is_no_clash(chat, connect, project, how):
    stopped = CodexChat(project, [turn(PLAN)], "limit" if how == "limit" else "done")
    codex, claude = chat("codex", stopped.id), chat("claude")
    codex.edited("plan.md")
    if how == "closed":
        codex.fire("end", reason="other")
    if how == "continued":
        connect("claude", claude.id).call("resume", chat=stopped.id)
    assert claude.edited("plan.md") == ""


def test_a_file_that_has_been_committed_since_is_no_clash(chat, project):
    claude = chat("claude")
    claude.edited("plan.md")
    chat("claude").edited("plan.md")
    commit(project, {"plan.md": "By train"})
    assert claude.told("tool") == ""


def test_an_edit_that_its_chat_committed_is_no_clash_when_the_file_changes_again(chat, project):
    earlier = chat("claude")
    earlier.edited("plan.md")
    commit(project, {"plan.md": "By train"})
    earlier.fire("stop")
    write(project / "plan.md", "By train, on Friday")
    assert chat("claude").edited("plan.md") == ""


# Who is working here


def at_work(chat, connect):
    """Return a new chat's start text, and the chats and files that `context` says are at work."""
    welcome = chat("claude").told()
    result = connect("claude").call("context")
    working = [one for one in result.get("working", []) if not one.get("own")]
    return (
        welcome,
        [one["agent"] for one in working],
        [one["path"] for one in result.get("editing", [])],
    )


def test_a_new_chat_hears_who_is_working_on_which_uncommitted_files(chat, connect, project, second):
    lately = time.time() - 60
    busy = CodexChat(project, [turn(TRAINS, "trains.md", "hotel.md")], "unfinished", at=lately)
    CodexChat(project, [turn("Sort the photos.", "photos.md")], at=time.time() - 5 * HOUR)
    CodexChat(second, [turn("Rent a car.", "car.md")], at=lately)
    connect("codex", busy.id).call("context", hold=["budget.md"])
    commit(project, {"hotel.md": "The ryokan"})
    write(project / "trains.md", "At ten")
    welcome, working, editing = at_work(chat, connect)
    assert re.search("codex.*working.*trains.md.*budget.md", welcome)
    assert not re.search(r"(hotel|photos|car)\.md", welcome)
    assert (working, editing) == (["codex"], ["trains.md"])
    assert "working" not in chat("codex", busy.id).told()


@pytest.mark.parametrize("how", ["closed", "limit", "continued"])
def test_a_chat_that_has_stopped_is_not_working_until_it_goes_on(chat, connect, project, how):
    ending = "limit" if how == "limit" else "done"
    stopped = CodexChat(project, [turn(TRAINS, "trains.md")], ending, at=time.time() - 60)
    connect("codex", stopped.id).call("context")
    if how == "closed":
        chat("codex", stopped.id).fire("end", reason="other")
    if how == "continued":
        connect("copilot").call("resume", chat=stopped.id)
    welcome, working, editing = at_work(chat, connect)
    assert not re.search(r"working|trains\.md", welcome)
    assert "codex" not in working
    assert editing == []
    stopped.add([turn(HOTEL, "hotel.md") | {"at": time.time() + 5}])
    assert re.search("codex.*working.*hotel.md", chat("claude").told())


def test_a_job_is_working_until_it_has_finished(acm, chat, connect, standin):
    gate = Gate()
    edits = do.transcript({"actions": [{"edit": "plan.md"}], "at": time.time()})
    standin("codex", do.edit("plan.md"), edits, gate.step, do.say("Done."))
    with contextlib.closing(Boss(acm, "copilot")) as boss:
        job = boss.start("codex")
        until(lambda: acm.json("context").get("editing"))
        assert re.search("codex.*working.*plan.md", chat("claude").told())
        gate.open()
        boss.ended(job)
    welcome, working, editing = at_work(chat, connect)
    assert "working" not in welcome
    assert (working, editing) == ([], [])


def test_a_hold_whose_chat_hit_its_limit_says_that_resume_takes_it_over(chat, connect, project):
    holder = CodexChat(project, [turn(PLAN)])
    connect("codex", holder.id).call("context", hold=["plan.md"])
    server = connect("claude")
    claude = chat("claude", server.chat)
    assert re.fullmatch("(?!.*resume).+", claude.edit("plan.md"))
    say(holder, TRAINS, ending="limit")
    advice = f"limit.*resume.*{holder.id}.*takes it over"
    assert re.search(advice, claude.edit("plan.md"))
    result = server.call("context", hold=["plan.md"])
    assert re.search(advice, json.dumps(result["held"]))
    assert re.search(advice, json.dumps(result["busy"]))
    assert "working" not in claude.told()
    server.call("resume", chat=holder.id)
    assert claude.edit("plan.md") == ""
