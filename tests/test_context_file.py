"""CONTEXT.md as a file: openmem's format, what people type, what survives damage, and the lock."""

import contextlib
import itertools
import json
import os
import random
import re
import resource
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import inner
from support.repos import commit, git, write
from support.sandbox import until
from support.sharing import CONTEXT, append, entry, notes, remember, replace, texts

PIECES = (
    *(
        "<!-- ctx: 2026-01-01T00:00:00Z | agent: user -->",
        "<!--",
        "-->",
        "<!--ctx:",
        "<!--0a1b2c-->",
        " | id: n_1",
    ),
    *(
        "# Context Memory",
        "## Heading",
        "#",
        "<<<<<<< HEAD",
        "=======",
        ">>>>>>> side",
        "||||||| base",
        "---",
        "...",
    ),
    *(
        "```",
        "~~~",
        "- item",
        "&#10;",
        "&#",
        "35;",
        "&amp;",
        "&",
        "|",
        ",",
        "=",
        ":",
        "\\",
        "word",
        "Two words",
    ),
    *(
        "\n",
        "\n",
        "\n",
        "\n\n",
        "\r\n",
        "\r",
        "\t",
        " ",
        "    ",
        "\x00",
        "\x0c",
        "\x1b[31m",
        "\x1c",
        "\x85",
        "\xa0",
    ),
    *("\u2028", "\u3000", "\ufeff", "é", "e\u0301", "日本語", "😀", "&#٣;", "\u202e"),
)


def arbitrary(rng, most):
    return "".join(rng.choice(PIECES) for _ in range(rng.randint(1, most)))


@pytest.fixture
def file(project):
    return project / CONTEXT


def by_section(acm):
    return sorted((note.get("section", ""), note["text"]) for note in notes(acm).values())


# openmem's format


def test_openmems_entries_are_read_with_their_time_agent_and_section(acm, file):
    gotcha = "Migrations need the database.\n\n### Why\nThey connect."
    second = entry(gotcha, "2026-05-24T09:12:44.553Z", agent="cursor", section="Gotchas")
    third = "\n<!-- ctx: 2026-05-25T00:00:00.000Z -->\nNobody signed this.\n"
    write(file, "# Context Memory\n" + entry("Amounts are integer cents.") + second + third)
    assert sorted(
        (note["at"], note["by"], note.get("section"), note["text"]) for note in notes(acm).values()
    ) == [
        ("2026-05-23T18:42:33Z", "claude", None, "Amounts are integer cents."),
        ("2026-05-24T09:12:44Z", "cursor", "Gotchas", gotcha),
        ("2026-05-25T00:00:00Z", "unknown", None, "Nobody signed this."),
    ]


def test_an_entry_without_an_id_gets_the_same_one_every_time(acm, file, state):
    write(file, entry("Amounts are integer cents."))
    (first,) = notes(acm)
    shutil.rmtree(state)
    write(file, entry("Another, above it.") + file.read_text())
    assert notes(acm)[first]["text"] == "Amounts are integer cents."


def test_entries_are_written_as_openmem_writes_them(acm, file):
    acm("share")
    plain = remember(acm, "Amounts are integer cents & never floats.", "--harness", "claude")
    filed = remember(
        acm, "Migrations need the `db`.", "--harness", "cursor", "--section", "Gotchas"
    )
    opening, more = (
        r"\n<!-- ctx: \d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z \| agent: ",
        r"(?: \| \w+: [^|\n]+)* -->\n",
    )
    assert re.fullmatch(
        rf"# Context Memory\n{opening}claude \| id: {plain}{more}"
        r"Amounts are integer cents & never floats\.\n"
        rf"{opening}cursor \| section: Gotchas \| id: {filed}{more}"
        r"## Gotchas\n\nMigrations need the `db`\.\n",
        file.read_text(),
    )


def test_a_file_with_windows_line_ends_keeps_them(acm, file, state):
    write(file, "# Context Memory\r\n")
    acm("share")
    note = remember(acm, "Steps:\n- build\n- test", "--section", "Release")
    assert not re.search(rb"(?<!\r)\n", file.read_bytes())
    shutil.rmtree(state)
    assert notes(acm)[note]["text"] == "Steps:\n- build\n- test"


# Files that people type

TYPED = """\
---
project: trip
tags: [travel]
---
# Trip

<!-- Say here what the project is. -->

## Decisions
- Amounts are integer cents
- Dates are UTC

## Gotchas
<!--
Nothing yet.
-->
-

## Commands

```sh
# not a heading
make test
```
"""


@pytest.mark.parametrize(
    "saved",
    [
        *(TYPED.replace("\n", end) for end in ("\n", "\r\n", "\r", "  \n")),
        "\ufeff" + TYPED,
        TYPED.rstrip(),
    ],
    ids=["plain", "crlf", "cr", "trailing-spaces", "bom", "no-last-newline"],
)
def test_a_typed_file_reads_section_by_section(acm, file, saved):
    write(file, saved)
    assert by_section(acm) == [
        ("Commands", "```sh\n# not a heading\nmake test\n```"),
        ("Decisions", "- Amounts are integer cents\n- Dates are UTC"),
    ]
    assert {note["source"] for note in notes(acm).values()} == {"repository"}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("", []),
        ("Just one line", [("", "Just one line")]),
        ("## C#\nUse records\n## Style ##\nTabs\n", [("C#", "Use records"), ("Style", "Tabs")]),
        (
            "## A\nOpen one with `<!--`\n## B\nTabs\n",
            [("A", "Open one with `<!--`"), ("B", "Tabs")],
        ),
        ("## A\n```html\n<!-- build:js -->\n```\n", [("A", "```html\n<!-- build:js -->\n```")]),
        ("## A\n#12 is the bug\n", [("A", "#12 is the bug")]),
    ],
    ids=[
        "empty",
        "no-heading",
        "hash-in-heading",
        "unclosed-comment",
        "comment-in-code",
        "hash-in-text",
    ],
)
def test_typed_text_is_not_mistaken_for_structure(acm, file, typed, expected):
    write(file, typed)
    assert by_section(acm) == expected


def test_a_section_longer_than_a_note_is_kept_whole(acm, file):
    write(file, "## Long\n" + "".join(f"- fact {n:05}\n" for n in range(3000)))
    found = texts(acm)
    assert max(map(len, found)) <= 16_000
    assert len(set(re.findall(r"- fact \d{5}", "\0".join(found)))) == 3000


def test_an_unsettled_merge_shows_both_sides_and_no_marker(acm, file):
    write(
        file, f"# Context Memory\n<<<<<<< HEAD{entry('Ours')}======={entry('Theirs')}>>>>>>> side\n"
    )
    assert texts(acm) == ["Ours", "Theirs"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "## Café\nCrème\n".encode("latin-1"), "UTF-8"),
        (lambda: "## Style\nTabs\n".encode("utf-16"), "UTF-8"),
        (lambda: b"word\n" * 4_000_000, "16 MB"),
    ],
    ids=["latin-1", "utf-16", "huge"],
)
def test_a_file_that_cannot_be_read_is_named_and_left_as_it_is(acm, file, make, cause):
    acm("share")
    write(file, make())
    size = file.stat().st_size
    assert cause in acm.json("note", "Amounts are integer cents", "--tier", "long")["problems"][0]
    shown = acm.json("context")
    assert [note["text"] for note in shown["notes"]] == ["Amounts are integer cents"]
    assert re.search(f"CONTEXT.md.*{cause}", shown["problems"][0])
    assert file.stat().st_size == size


# Round trips


def arbitrary_entries(rng, count):
    return [
        inner.entry(
            f"n_{rng.getrandbits(48):012x}",
            arbitrary(rng, 12),
            "codex",
            1_780_000_000 + rng.randrange(10**6),
            arbitrary(rng, 4) if rng.random() < 0.7 else "",
            {arbitrary(rng, 3): "0123456789abcdef" for _ in range(rng.randrange(3))},
        )
        for _ in range(count)
    ]


def markdown(entries):
    return "".join(one.markdown() for one in entries)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_any_text_section_and_path_round_trips(line_end):
    for seed in range(600):
        entries = arbitrary_entries(random.Random(seed), 4)
        written = ("# Context Memory\n" + markdown(entries)).replace("\n", line_end)
        assert inner.read_entries(written) == entries, seed
        assert written.count("<!-- ctx:") == len(entries), seed
        assert not re.search(r"(?m)^(<{7}|={7}|>{7})|[\x00\x1b]", written), seed


def test_any_note_comes_back_from_the_file_alone(acm, connect, state):
    acm("share")
    codex, rng, added = connect("codex"), random.Random(1), {}
    for number in range(40):
        text, section = f"{arbitrary(rng, 8)}{number}{arbitrary(rng, 8)}", arbitrary(rng, 3)
        added[codex.call("note_add", text=text, section=section, tier="long")["id"]] = text
    before = notes(acm)
    codex.close()
    shutil.rmtree(state)
    after = notes(acm)
    assert {key: note["text"] for key, note in after.items()} == added
    assert after == {key: note | {"source": "repository"} for key, note in before.items()}


@pytest.mark.parametrize("seed", range(12))
def test_a_union_merge_of_entries_with_lines_in_common_loses_none(project, file, seed):
    rng = random.Random(seed)

    def similar():
        entries = arbitrary_entries(rng, rng.randint(1, 6))
        lines = ["Steps:", "- build", "- test", ""]
        bodies = (
            "\n".join(["Steps:", *rng.choices(lines, k=rng.choice([0, 0, 1, 2, 6]))])
            for _ in entries
        )
        return [
            one._replace(text=body, section=rng.choice(["", "A", "A", "B"]))
            for one, body in zip(entries, bodies)
        ]

    base, theirs, ours = similar(), similar(), similar()
    commit(project, {CONTEXT: markdown(base), ".gitattributes": "CONTEXT.md merge=union\n"})
    git(project, "branch", "side")
    commit(project, {CONTEXT: markdown(base + theirs)})
    git(project, "switch", "--quiet", "side")
    commit(project, {CONTEXT: markdown(base + ours)})
    git(project, "merge", "--quiet", "--no-edit", "main")
    assert sorted(inner.read_entries(file.read_text())) == sorted(base + theirs + ours)


# Damage


def mutated(rng, text):
    for _ in range(rng.randint(1, 5)):
        at, length = rng.randrange(len(text) + 1), rng.choice([0, 1, 5, 60])
        put = rng.choice(
            ["", arbitrary(rng, 3), text[rng.randrange(len(text) + 1) :][:80], "9" * 30, "&#55296;"]
        )
        text = text[:at] + put + text[at + length :]
    return text


def test_damage_to_one_entry_spares_the_others():
    for seed in range(600):
        rng = random.Random(seed)
        first, middle, last = arbitrary_entries(rng, 3)
        found = inner.read_entries(
            f"{first.markdown()}\n{mutated(rng, middle.markdown())}{last.markdown()}"
        )
        assert (found[0], found[-1]) == (first, last), seed


def test_a_server_answers_whatever_the_file_holds(acm, connect, file):
    private = remember(acm, "Never shared", "--scope", "private")
    acm("share")
    old = remember(acm, "README.md says port 80", "--section", "Facts")
    acm("mark", remember(acm, "Steps:\n- build", "--supersedes", old), "retracted")
    loop = entry("One", id="n_1", supersedes="n_2") + entry(
        "Two", id="n_2", supersedes=f"n_1,{private}"
    )
    sound, codex = (
        TYPED + file.read_text() + loop + entry("Late", "9999-12-31T23:59:59Z"),
        connect("codex"),
    )
    for seed in range(60):
        write(file, mutated(random.Random(seed), sound))
        shown = codex.call("context", full=True)
        assert "problems" not in shown, seed
        assert private in [note["id"] for note in shown["notes"]], seed
        for note in shown["notes"]:
            assert codex.call("read", id=note["id"])["text"], seed


def test_an_entry_cut_short_by_a_full_disk_does_not_replace_its_note(acm, file, state):
    # Pad the file, so that the limit below spares the store.
    write(file, "<!-- " + "padding " * 250_000 + "-->\n")
    acm("share")
    text, room = "Never " + "ever " * 100 + "deploy on Fridays", file.stat().st_size + 300
    limited = acm.start(
        "--json",
        "note",
        text,
        "--tier",
        "long",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert "CONTEXT.md" in json.loads(limited.communicate()[0])["problems"][0]
    assert texts(acm) == [text]
    acm("share")
    shutil.rmtree(state)
    assert texts(acm) == [text]


def test_an_entry_written_twice_reads_as_one(acm, file, state):
    acm("share")
    note = remember(acm, "Amounts are integer cents")
    append(file, file.read_text().removeprefix("# Context Memory\n"))
    shutil.rmtree(state)
    assert list(notes(acm)) == [note]


def test_an_editor_that_strips_blank_lines_changes_no_note(acm, file):
    acm("share")
    ids = {
        remember(acm, "Steps:\n\n- build  \n- test", "--section", "Release"),
        remember(acm, "Use tabs"),
    }
    replace(file, "\n\n<!-- ctx", "\n<!-- ctx")
    replace(file, "## Release\n\n", "## Release\n")
    assert set(notes(acm)) == ids


# The lock

OPENMEM = json.dumps({"pid": 1, "timestamp": "2026-05-23T18:42:33.182Z", "tool": "openmem"})


def test_a_write_waits_for_openmems_lock_and_a_read_does_not(acm, connect, file):
    acm("share")
    lock, codex = write(file.parent / ".lock", OPENMEM), connect("codex")
    call = codex.begin("note_add", text="Amounts are integer cents", tier="long")
    until(lambda: notes(acm))
    with pytest.raises(TimeoutError):
        codex.reply(call, timeout=0.3)
    assert (lock.read_text(), "cents" in file.read_text()) == (OPENMEM, False)
    lock.unlink()
    assert codex.finish(call)["id"] in file.read_text()
    assert not lock.exists()


@pytest.mark.parametrize(
    ("content", "age"),
    [(OPENMEM, 31), ("", 31), (OPENMEM.replace("openmem", "acm"), 0)],
    ids=["old", "empty", "ours"],
)
def test_an_abandoned_lock_is_taken_over(acm, file, content, age):
    acm("share")
    lock = write(file.parent / ".lock", content)
    os.utime(lock, (time.time() - age,) * 2)
    assert remember(acm.using(timeout=25), "Amounts are integer cents") in file.read_text()
    assert not lock.exists()


def write_as_openmem(file, stop):
    """Follow openmem's protocol, but rewrite the whole file.

    A write beside the lock would therefore be lost.
    """
    lock, written = file.parent / ".lock", []
    while not stop.wait(0.005):
        with contextlib.suppress(FileExistsError):
            with lock.open("x") as held:
                held.write(OPENMEM)
            written.append(f"openmem wrote {len(written)}")
            content = file.read_text() + entry(written[-1])
            time.sleep(0.005)
            write(file.with_suffix(".new"), content).replace(file)
            lock.unlink()
            stop.wait(0.05)
    return written


def write_until_killed(client, name, acknowledged):
    with contextlib.suppress(EOFError, OSError):
        for number in itertools.count():
            text = f"{name} wrote {number}\n" + "filler\n" * 20 + "end"
            result = client.call("note_add", text=text, tier="long")
            if "problems" not in result:
                acknowledged[result["id"]] = text


def kill_the_holder(lock, clients):
    """Kill whichever of our servers is inside the lock, if one is."""
    with contextlib.suppress(OSError, ValueError):
        holder = json.loads(lock.read_text())
        assert holder.keys() == {"pid", "timestamp", "tool"}
        for client in clients:
            if client.process.pid == holder["pid"] and client.process.poll() is None:
                client.process.kill()
                return client.process.wait()


def test_eight_writers_beside_openmem_lose_nothing_when_some_are_killed(acm, connect, file, state):
    acm("share")
    clients, acknowledged, stop = [connect("codex") for _ in range(8)], {}, threading.Event()
    with ThreadPoolExecutor(9) as pool:
        try:
            openmem = pool.submit(write_as_openmem, file, stop)
            writers = [
                pool.submit(write_until_killed, one, f"w{n}", acknowledged)
                for n, one in enumerate(clients)
            ]
            for goal in (15, 30, 45, 60):
                until(lambda goal=goal: len(acknowledged) >= goal, 90)
                until(lambda: kill_the_holder(file.parent / ".lock", clients), 90)
            reached = len(acknowledged)
            until(
                lambda: len(acknowledged) >= reached + 15 and "openmem wrote 1" in file.read_text(),
                90,
            )
        finally:
            stop.set()
            for client in clients:
                client.process.kill()
    assert [writer.result() for writer in writers] == [None] * 8
    shutil.rmtree(state)
    found = {key: note["text"] for key, note in notes(acm).items()}
    assert acknowledged.items() <= found.items()
    assert sorted(text for text in found.values() if text.startswith("openmem")) == sorted(
        openmem.result()
    )
    whole = r"openmem wrote \d+|w\d wrote \d+\n(filler\n){20}end"
    assert [text for text in found.values() if not re.fullmatch(whole, text)] == []
    assert len(set(found.values())) == len(found)
