"""Transcripts and worker streams that are cut short, garbled, huge or in a form unknown to acm."""

import json
import random
import re
import subprocess

import pytest

from support import inner, samples
from support import standin as do
from support.chats import ENDINGS, FORMS, ClaudeChat, CodexChat, iso
from support.reading import OpenCodeStore, database, events, jsonl, listing, simple_chat
from support.repos import snapshot, write
from support.samples import EVERY, SAMPLES

FILES = {  # the agents that keep JSON lines, and where
    "codex": ".codex/sessions/*/*/*/*.jsonl",
    "claude": ".claude/projects/*/*.jsonl",
    "cursor": ".cursor/projects/*/agent-transcripts/*/*.jsonl",
    "gemini": ".gemini/tmp/*/chats/*.jsonl",
    "copilot": ".copilot/session-state/*/events.jsonl",
}
STREAMS = {
    "codex": "exec-*.jsonl",
    "claude": "headless-*.jsonl",
    "cursor": "print-stream.jsonl",
    "opencode": "**/run-*.jsonl",
    "gemini": "headless-*.jsonl",
    "copilot": "headless-*.jsonl",
}
ODD = [
    None,
    True,
    0,
    -1,
    1e308,
    10**30,
    "",
    "x",
    "\0",
    "\ud83d",
    [],
    [None],
    [[]],
    ["x"],
    {},
    {"type": []},
]
PYTHONS_WORDS = (
    "object has no",
    "unhashable",
    "not iterable",
    "not subscriptable",
    "out of range",
    "must be",
    "internal",
)
WHOLE = ["user: Plan it", "assistant: Done."]


def file_of(home, agent):
    (path,) = home.glob(FILES[agent])
    return path


@pytest.mark.parametrize("agent", FILES)
def test_a_half_written_last_line_is_read_once_it_is_whole(connect, project, home, agent):
    chat, server = simple_chat(agent, project, "Plan it", "Café."), connect()
    path = file_of(home, agent)
    whole = path.read_bytes()
    for size, said in [
        (20, []),
        (whole.index("é".encode()) + 1, ["Plan it"]),
        (len(whole), ["Plan it", "Café."]),
    ]:
        write(path, whole[:size])
        found = server.call("chats")
        assert "problems" not in found
        assert [one["first"] for one in found.get("chats", ())] == said[:1]
        assert [
            message["text"] for message in server.attempt("read", id=chat).get("messages", ())
        ] == said


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.replace(
            b"\n", b'\n\0\0\0\n[1]\nnull\n{"type":\n' + b"[" * 20_000 + b"\n"
        ),
        lambda data: data.rstrip(),
        lambda data: "".join(json.dumps(json.loads(line)) + "\n" for line in data.splitlines()),
    ],
    ids=["bom", "crlf", "blank lines", "garbage lines", "no last newline", "spaces"],
)
def test_untidy_files_read_the_same(acm, project, home, change):
    chats = [simple_chat(agent, project, "Plan it") for agent in FILES]
    for path in (file_of(home, agent) for agent in FILES):
        write(path, change(path.read_bytes()))
    assert {chat: one["ended"] for chat, one in listing(acm).items()} == dict.fromkeys(
        chats, "done"
    )
    assert [events(acm, chat) for chat in chats] == [WHOLE] * len(chats)


@pytest.mark.parametrize("agent", EVERY)
def test_invalid_utf8_and_half_an_emoji_are_replaced(connect, project, home, agent):
    chat, server = simple_chat(agent, project, "Plan BYTES \ud83d it"), connect()
    if agent in FILES:
        write(file_of(home, agent), file_of(home, agent).read_bytes().replace(b"BYTES", b"\xff"))
    else:
        with database(OpenCodeStore().path) as db:
            db.execute("UPDATE part SET data = replace(data, 'BYTES', CAST(x'ff' AS TEXT))")
    expected = "Plan \ufffd \ufffd it"
    assert server.call("chats")["chats"][0]["first"] == expected
    assert server.call("resume", chat=chat)["messages"][0]["text"] == expected
    assert server.call("note_search", query="plan")["hits"][0]["text"] == expected


@pytest.mark.parametrize("agent", EVERY)
def test_a_300_kb_first_message(connect, project, agent):
    asked = (
        "Fix this log:\n"
        + "2026-01-05 10:00:00 ERROR 京都 timed out\n" * 7200
        + "Keep the API as it is."
    )
    chat, server = simple_chat(agent, project, asked), connect()
    (entry,) = server.call("chats")["chats"]
    assert (entry["first"][:13], entry["ended"]) == ("Fix this log:", "done")
    first, last = server.call("resume", chat=chat)["messages"]
    assert len(server.text.encode()) <= 16_000
    assert first["text"].startswith("Fix this log:")
    assert first["text"].endswith("Keep the API as it is.")
    assert last["text"] == "Done."


@pytest.mark.parametrize("form", FORMS)
def test_a_50_mb_line(acm, project, form):
    action = {"run": "make", "output": "x" * 50_000_000 + "\nthe cause", "exit": 2}
    chat = FORMS[form](project, [{"user": "Build it", "actions": [action]}], "limit")
    assert listing(acm)[chat.id]["ended"] == "limit"
    handoff = acm.json("resume", chat.id)
    chat.path.unlink()
    assert handoff["messages"] == [{"n": 1, "role": "user", "text": "Build it"}]
    assert handoff["failed"] == {"command": "make", "exit": 2, "output": "the cause"}


# Large files, of which a list reads only the two ends


@pytest.mark.parametrize("form", FORMS)
def test_both_ends_of_a_large_chat_are_found_behind_any_amount_of_noise(acm, project, form):
    rng, expected = random.Random(1), {}

    def noise():
        return [
            {"type": "novel", "text": "京" * rng.choice([1, 2700, 11_000, 45_000])}
            for _ in range(rng.randrange(3))
        ]

    for number, ended in enumerate(ENDINGS * 4):
        start = 1_700_000_040 + 600 * number
        chat = FORMS[form](project, [], at=start)
        chat.append(noise())
        chat.add(
            [{"user": f"Chat {number}", "actions": [{"run": "ls", "output": "é" * 20_000}]}],
            "limit",
        )
        actions = [
            {"run": "ls", "output": "é" * rng.choice([1, 4000, 30_000])}
            for _ in range(rng.randrange(3))
        ]
        chat.add([{"user": "More", "actions": actions, "at": start + 120}], ended)
        chat.append(noise())
        expected[chat.id] = (f"Chat {number}", ended, iso(start + 120)[:16])
    found = {
        chat: (one["first"], one["ended"], one["updated"][:16])
        for chat, one in listing(acm).items()
    }
    assert found == expected


@pytest.mark.parametrize("agent", ["cursor", "gemini", "copilot"])
def test_large_samples_are_listed_as_the_small_ones_are(acm, project, home, agent):
    samples.install(project, agent)
    before, noise = listing(acm), jsonl([{"novel": "京" * 3000}])
    for path in home.glob(FILES[agent]):
        write(path, path.read_bytes().replace(b"\n", b"\n" + noise * 3))
    after = listing(acm)
    assert before
    assert {chat: (one["first"], one["ended"]) for chat, one in after.items()} == {
        chat: (one["first"], one["ended"]) for chat, one in before.items()
    }


def test_a_large_chat_that_was_rewound_to_its_start_is_listed_by_the_prompt_that_stands(
    acm, project
):
    chat = ClaudeChat(
        project, [{"user": "Abandoned", "actions": [{"run": "ls", "output": "x" * 150_000}]}]
    )
    chat.leaf = None
    chat.add([{"user": "Start over"}])
    assert listing(acm)[chat.id]["first"] == "Start over"


# What cannot be read


def test_a_compressed_rollout_is_read_or_named(acm, project):
    plain, packed = (CodexChat(project, [{"user": "Plan it"}]) for _ in range(2))
    data = packed.path.read_bytes()
    # One raw block.
    frame = b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data
    write(f"{packed.path}.zst", frame)
    packed.path.unlink()
    if subprocess.run(["python3", "-c", "import compression.zstd"], capture_output=True).returncode:
        found = acm.json("chats")
        assert [chat["chat"] for chat in found["chats"]] == [plain.id]
        assert [packed.id in problem and "zstd" in problem for problem in found["problems"]] == [
            True
        ]
        assert "zstd" in acm.run("resume", packed.id, code=1).stderr
    else:
        assert listing(acm).keys() == {plain.id, packed.id}
        assert events(acm, packed.id) == WHOLE


def rewrite(pattern, change):
    return lambda home: [write(path, change(path.read_bytes())) for path in home.glob(pattern)]


def rename(pattern, names):
    return rewrite(pattern, lambda data: re.sub(b'"(%b)"' % names, rb'"new_\1"', data))


def alter(pattern, script):
    def damage(home):
        with database(next(home.glob(pattern))) as db:
            db.executescript(script)

    return damage


OPENCODE, EDITOR, BLOBS = (
    ".local/share/opencode/opencode.db",
    ".config/Cursor/*/*/state.vscdb",
    ".cursor/*/*/*/store.db",
)
UNKNOWN = {
    **{
        f"{agent} lines": (agent, rewrite(FILES[agent], lambda _: b'{"v":9,"say":"hi"}\n' * 3))
        for agent in FILES
    },
    "codex items": ("codex", rename(FILES["codex"], rb"event_msg|response_item|compacted")),
    "claude messages": ("claude", rename(FILES["claude"], rb"message|queued_command")),
    "gemini messages": ("gemini", rename(FILES["gemini"], rb"type")),
    "opencode file": ("opencode", rewrite(OPENCODE, lambda _: b"not a database" * 100)),
    "opencode tables": ("opencode", alter(OPENCODE, "ALTER TABLE session RENAME TO session_v3")),
    "opencode columns": (
        "opencode",
        alter(OPENCODE, "ALTER TABLE session RENAME directory TO place"),
    ),
    "opencode messages": (
        "opencode",
        alter(OPENCODE, "UPDATE message SET data = replace(data, 'role', 'author')"),
    ),
    "cursor-ide file": ("cursor-ide", rewrite(EDITOR, lambda data: data[:5000])),
    "cursor-ide tables": ("cursor-ide", alter(EDITOR, "DROP TABLE cursorDiskKV")),
    "cursor-cli tables": ("cursor-cli", alter(BLOBS, "DROP TABLE blobs")),
    "cursor-cli blobs": ("cursor-cli", alter(BLOBS, "UPDATE blobs SET data = x'0a20ff'")),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_an_unknown_store_is_named_and_does_not_stop_the_others(acm, project, home, case):
    store, damage = UNKNOWN[case]
    samples.install(project, store)
    damage(home)
    other = simple_chat("claude" if store == "codex" else "codex", project, "Plan it")
    found = acm.json("chats")
    assert other in [chat["chat"] for chat in found["chats"]]
    assert {problem.partition(":")[0] for problem in found.get("problems", ())} == {
        store.partition("-")[0]
    }


def test_resume_does_not_pass_off_an_unreadable_store_as_no_chats(acm, home):
    write(home / OPENCODE, "not a database" * 100)
    assert "opencode.db" in acm.run("resume", code=1).stderr


def test_reading_changes_none_of_the_agents_files(acm, project, home, tmp_path):
    samples.install(project, *EVERY, "codex-index")
    before, elsewhere = snapshot(home), acm.using(env={"ACM_HOME": tmp_path})
    assert elsewhere.json("index")["indexed"] == 20
    assert {
        name: data for name, data in snapshot(home).items() if not name.endswith(("-wal", "-shm"))
    } == before


# Seeded damage


def mutated(value, rng, rate):
    """A JSON value with some of its parts dropped or replaced by others of any type."""
    if rng.random() < rate:
        return rng.choice(ODD)
    if isinstance(value, dict):
        return {
            key: mutated(item, rng, rate) for key, item in value.items() if rng.random() > rate / 3
        }
    return [mutated(item, rng, rate) for item in value] if isinstance(value, list) else value


def damaged(data, rng):
    """Damage JSON lines.

    Values are changed, lines swapped and repeated, bytes flipped and perhaps the end cut off.
    """
    rate = rng.choice([0.01, 0.05, 0.15])
    records = [mutated(json.loads(line), rng, rate) for line in data.split(b"\n") if line]
    records.insert(rng.randrange(len(records)), rng.choice(records))
    records.insert(rng.randrange(len(records)), records.pop(rng.randrange(len(records))))
    result = bytearray(jsonl(records))
    for _ in range(rng.randrange(4)):
        result[rng.randrange(len(result))] = rng.randrange(256)
    return bytes(result[: rng.choice([None, None, rng.randrange(len(result))])])


def check_events(found):
    for event in found:
        assert (type(event.text), type(event.detail)) == (str, str), event
        assert event.code is None or type(event.code) is int, event
        inner.stored(event)


@pytest.mark.parametrize("agent", FILES)
def test_damaged_lines_never_stop_a_reader(project, home, agent):
    samples.install(project, agent)
    originals, count = [path.read_bytes() for path in sorted(home.glob(FILES[agent]))], 0
    for seed in range(150):
        rng = random.Random(seed)
        form = rng.choice(["paginated", "legacy", "bare"])
        lines = damaged(rng.choice(originals), rng).split(b"\n")
        transcript = inner.read_transcript(agent, lines, form)
        assert transcript.ended in ("", *ENDINGS)
        check_events(transcript.events)
        count += len(transcript.events)
    assert count > 100


def streams_of(agent):
    return [path.read_bytes() for path in sorted((SAMPLES / agent).glob(STREAMS[agent]))]


@pytest.mark.parametrize("agent", STREAMS)
def test_damaged_lines_never_stop_the_following_of_a_worker(agent):
    originals, count = streams_of(agent), 0
    for seed in range(250):
        rng = random.Random(seed)
        found, stream = inner.follow_worker(agent, damaged(rng.choice(originals), rng).split(b"\n"))
        check_events(found)
        count += len(found)
        texts = [
            stream.chat,
            stream.answer,
            *(text for refusal in stream.refusals() for text in refusal),
        ]
        assert {type(text) for text in texts} == {str}
    assert count > 100


@pytest.mark.parametrize("agent", STREAMS)
def test_a_job_whose_stream_breaks_off_in_garbage_fails(acm, standin, agent):
    opening = streams_of(agent)[0].partition(b"\n")[0]
    garbage = damaged(opening, random.Random(2)).decode(errors="replace") + '\n[1]\n{"type":"resu'
    standin(agent, do.emit(garbage), do.exit(1))
    (job,) = acm.json("delegate", agent, "Plan it", "--seconds", 50, code=None)["jobs"]
    assert job["state"] == "failed"
    assert not any(words in json.dumps(job) for words in PYTHONS_WORDS)


@pytest.mark.parametrize(
    ("seed", "opencode"), [(1, "opencode"), (2, "opencode2"), (3, "opencode"), (4, "opencode2")]
)
def test_every_tool_copes_with_a_home_full_of_damaged_stores(
    connect, project, home, seed, opencode
):
    rng = random.Random(seed)
    for path in samples.install(
        project, *(opencode if agent == "opencode" else agent for agent in EVERY)
    ):
        if path.suffix == ".jsonl":
            write(path, damaged(path.read_bytes(), rng))
        elif path.suffix == ".txt":
            write(path, path.read_bytes()[: rng.randrange(200)])
    columns = [(OPENCODE, table, "data") for table in ("message", "part", "session_message")]
    columns += [
        (EDITOR, "cursorDiskKV", "value"),
        (EDITOR, "composerHeaders", "value"),
        (BLOBS, "blobs", "data"),
    ]
    for pattern, table, column in columns:
        with database(next(home.glob(pattern))) as db:
            db.create_function(
                "mutated", 1, lambda text: json.dumps(mutated(json.loads(text), rng, 0.08))
            )
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall():
                db.execute(
                    f"UPDATE {table} SET {column} = mutated({column})"
                    f" WHERE CAST({column} AS TEXT) LIKE '{{%'"
                )
    server = connect("codex")
    found = server.call("chats")
    results = [found, server.call("context"), server.call("note_search", query="plan")]
    for chat in found["chats"]:
        results += [server.call("resume", chat=chat["chat"]), server.call("read", id=chat["chat"])]
    assert len(found["chats"]) > 5
    problems = [problem for result in results for problem in result.get("problems", ())]
    assert not [problem for problem in problems if any(words in problem for words in PYTHONS_WORDS)]
    assert "Traceback" not in server.stderr
