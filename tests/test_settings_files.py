"""Settings files as people really keep them.

Setup changes only acm's entries, and --remove undoes just that.
"""

import json
import random
import re
import shutil

import pytest

from support import inner
from support.repos import snapshot, write
from support.settings import AGENTS, HOOKS, SERVERS, command_of, entry, hooks, parse, parsed, traces

TOML = SERVERS["codex"][0]
JSON_FILES = sorted(
    {files[0] for files in (*SERVERS.values(), *HOOKS.values())} - {TOML, HOOKS["copilot"][0]}
    | {".cursor/cli-config.json"}
)

# SERVERS stands for the key under which the file's agent keeps its servers.
PLAIN = """\
{
  "version": 1,
  "theme": "Zürich 🚆",
  "SERVERS": {
    "maps": {
      "command": "maps",
      "args": ["--url", "https://example.invalid/*x*/"]
    }
  },
  "permissions": {
    "allow": [
      "Bash(ls)"
    ]
  },
  "hooks": {
    "Stop": [{"hooks": [{"type": "command", "command": "say done"}]}]
  }
}
"""
COMMENTED = """\
// My settings { "acm": 1 }
{
  "version": 1, /* "SERVERS": {}, */
  "SERVERS": { // servers
    "maps": {"command": "maps"} // the last one, with a } in it
    // "off": {"command": "off"},
  },
  "permissions": {"allow": [ /* none yet */ ]},
  "hooks": {
    // none yet
  }
} // the end"""
UNTIDY_JSON = {
    "plain": PLAIN,
    "comments": COMMENTED,
    "bom, crlf": "\ufeff" + COMMENTED.replace("\n", "\r\n"),
    "trailing commas": re.sub(r"(?<=[\"}\]])(?=\n *[}\]])", ",", PLAIN),
    "leading commas": re.sub(r",\n( *)", r"\n\1, ", PLAIN),
    "tabs": PLAIN.replace("  ", "\t"),
    "one line": json.dumps(json.loads(PLAIN), separators=(",", ":")),
    "escapes": (
        '{"version": 1, "a\\"b": "\\\\", "c": "\\ud83d \u2028",'
        ' "n": [1.50, 1E3, -0, 12345678901234567890123]}'
    ),
    "look-alikes": (
        '{"version": 1, "projects": {"/trip": {"SERVERS": {"acm": {"command": "theirs"}}}}}\n'
    ),
}
HOLLOW_JSON = {
    "empty": "",
    "blank": " \n\n",
    "bom alone": "\ufeff",
    "comment alone": "// nothing yet",
    "braces": "{ }",
    "open braces": "{\n}\n",
    "empty parts": '{"SERVERS": {}, "hooks": {\n}, "permissions": {"allow": [], "deny": []}}',
    "a name twice": '{"SERVERS": {"first": {}}, "SERVERS": {"second": {}}}',
}
PLAIN_TOML = """\
# My settings
model = "gpt-5.5"  # the best

[mcp_servers.maps]
command = "maps"
env = { URL = "https://example.invalid/#top", "A B" = 'c' }

[projects."/trips/Zürich 🚆"]
trust_level = "trusted"
"""
UNTIDY_TOML = {
    "plain": PLAIN_TOML,
    "bom, crlf": "\ufeff" + PLAIN_TOML.replace("\n", "\r\n"),
    "tabs": PLAIN_TOML.replace("\n", "\n\t").replace(" = ", "\t=\t") + "# the end\n",
    "dotted keys": "mcp_servers.maps.command = 'maps'\n\"mcp_servers\" . 'a.b' . command = 'ab'\n",
    "parent table": (
        '[mcp_servers]\nmaps = { command = "maps", args = [\n  "a", # first\n  "]",\n] }\n'
    ),
    "multi-line strings": 'a = """\n[mcp_servers.acm]\ncommand = "\\"""x" \\\n  y"""""\n'
    "b = '''\n[mcp_servers.acm]\n\\'''\n",
    "arrays of tables": (
        "[[skills.config]]\npath = 'C:\\a'\n[skills.config.x]\n[[skills.config]]\npath = 'b'\n"
    ),
    "scalars": (
        "a = 1979-05-27 07:32:00Z\nb = [0xFF, 1_000, -inf, 6.0e-3, 07:32:00]\n"
        "1 = true\n'' = [[1], [], {}]\n"
    ),
    "look-alikes": (
        '# [mcp_servers.acm]\n["mcp_servers.acm"]\na = 1\n[x.mcp_servers.acm]\ncommand = "theirs"\n'
    ),
    "blank lines at the end": 'model = "gpt-5.5"\n\n\n',
}
HOLLOW_TOML = {
    "empty": "",
    "bom alone": "\ufeff",
    "comment alone": "# nothing yet",
    "no last newline": "a = 1",
}


def collection(json_texts, toml_texts):
    """Each JSON text beside a TOML one, so that one run of setup covers both."""
    tomls = list(toml_texts.items())
    jsons = list(json_texts.items())
    pairs = [
        (jsons[n % len(jsons)], tomls[n % len(tomls)]) for n in range(max(len(jsons), len(tomls)))
    ]
    return [pytest.param(one[1], other[1], id=f"{one[0]} + {other[0]}") for one, other in pairs]


UNTIDY, HOLLOW = collection(UNTIDY_JSON, UNTIDY_TOML), collection(HOLLOW_JSON, HOLLOW_TOML)


def furnish(home, json_text, toml_text):
    """Write every agent's settings files, and return {name: bytes}."""
    keys = {file: key for file, _, key in SERVERS.values()}
    files = {
        name: json_text.replace("SERVERS", keys.get(name, "mcpServers")) for name in JSON_FILES
    }
    return {
        name: write(home / name, text).read_bytes()
        for name, text in (files | {TOML: toml_text}).items()
    }


def only_adds(before, after):
    rest = iter(after)
    return all(byte in rest for byte in before)


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    return whole[: len(part)] == part if isinstance(part, list) else whole == part


def with_a_users_edit(name, content):
    return content.replace(b"{", b'{"mine": true,', 1) if name != TOML else content + b"[mine]\n"


@pytest.mark.parametrize(("json_text", "toml_text"), UNTIDY + HOLLOW)
def test_setup_adds_then_changes_nothing_then_gives_the_bytes_back(acm, home, json_text, toml_text):
    files = furnish(home, json_text, toml_text)
    before = traces(home)
    acm("setup")
    for agent in AGENTS:
        assert command_of(entry(home, agent))[-2:] == ["--harness", agent]
    assert all(" hook start " in str(hooks(home, agent)) for agent in HOOKS)
    for name, old in files.items():
        new = (home / name).read_bytes()
        assert only_adds(old, new), name
        assert contains(parse(name, new), parse(name, old)), name
        assert new.count(b"\r\n") == (new.count(b"\n") if b"\r\n" in old else 0), name

    after = snapshot(home)
    acm("setup")
    assert snapshot(home) == after
    acm("setup", "--remove")
    assert traces(home) == before


@pytest.mark.parametrize(("json_text", "toml_text"), UNTIDY)
def test_remove_keeps_later_edits_and_needs_no_state_folder(acm, home, state, json_text, toml_text):
    json_text = json_text.replace('{ "acm": 1 }', "")  # so that the first brace is the file's own
    files = furnish(home, json_text, toml_text)
    acm("setup")
    for name in files:
        write(home / name, with_a_users_edit(name, (home / name).read_bytes()))
    shutil.rmtree(state)
    acm("setup", "--remove")
    assert {name: (home / name).read_bytes() for name in files} == {
        name: with_a_users_edit(name, old) for name, old in files.items()
    }


def test_remove_after_the_agent_has_rewritten_its_file(acm, home):
    """Agents keep empty lists in their files, and may require them."""
    theirs = {
        ".claude.json": {"mcpServers": {}},
        ".cursor/cli-config.json": {"permissions": {"allow": [], "deny": []}},
    }
    for name, settings in theirs.items():
        write(home / name, json.dumps({"version": 1} | settings))
    acm("setup", "claude", "cursor")
    for name in theirs:
        write(
            home / name, json.dumps(parsed(home / name) | {"starts": 2}, indent=4, sort_keys=True)
        )
    acm("setup", "--remove")
    for name, settings in theirs.items():
        assert parsed(home / name) == {"version": 1, "starts": 2} | settings


def test_remove_without_the_state_folder_leaves_nothing_of_acm_in_files_that_it_made(
    acm, home, state
):
    acm("setup", *AGENTS)
    shutil.rmtree(state)
    acm("setup", "--remove")
    assert [name for name, content in traces(home).items() if "acm" in f"{name} {content}"] == []


def test_the_users_comments_around_our_codex_table_outlive_it(acm, home):
    path = write(home / TOML, 'model = "gpt-5.5"\n')
    acm("setup")
    write(
        path,
        path.read_text().replace("[mcp_s", "# Memory\n[mcp_s")
        + "\n# Maps\n[mcp_servers.maps]\nurl = 'x'\n",
    )
    acm("setup", "--trust-delegate")
    acm("setup", "--remove")
    assert (
        path.read_text()
        == "model = \"gpt-5.5\"\n\n# Memory\n\n# Maps\n[mcp_servers.maps]\nurl = 'x'\n"
    )


def test_new_lines_follow_the_files_indentation(acm, home):
    path = write(home / SERVERS["gemini"][0], UNTIDY_JSON["tabs"].replace("SERVERS", "mcpServers"))
    acm("setup")
    assert '\n\t\t"acm": {\n\t\t\t"command"' in path.read_text()
    assert "\n " not in path.read_text()


# The file itself


@pytest.mark.parametrize("name", [TOML, ".claude.json"])
@pytest.mark.parametrize("content", ["", None], ids=["link", "dangling link"])
def test_a_link_into_dotfiles_stays_a_link(acm, home, name, content):
    target = home / "dotfiles/settings"
    target.parent.mkdir()
    if content is not None:
        write(target, content)
    (home / name).parent.mkdir(exist_ok=True)
    (home / name).symlink_to(target)
    before = traces(home)
    acm("setup", "codex", "claude")
    assert (home / name).is_symlink()
    assert "--harness" in target.read_text()
    acm("setup", "--remove")
    assert (home / name).is_symlink()
    assert traces(home) == before


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_a_file_keeps_its_mode(acm, home, mode):
    path = write(home / TOML, PLAIN_TOML)
    path.chmod(mode)
    for flags in ([], ["--remove"]):
        acm("setup", *flags)
        assert path.stat().st_mode & 0o777 == mode


def test_a_large_file_with_a_comment_deep_in_it(acm, home):
    projects = {
        f"/trips/{n}": {"history": [{"display": "Plan the trip"}] * 10} for n in range(3000)
    }
    text = json.dumps({"projects": projects, "last": [1]}, indent=2).replace(
        '"last": [', '"last": [ // mine'
    )
    path = write(home / ".claude.json", text)
    acm("setup", "claude")
    assert entry(home, "claude")
    assert path.read_text().startswith(text[:-2])


# Files that are left alone

CURSOR = SERVERS["cursor"][0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (CURSOR, '{\n  "a": 1\n  "b": 2\n}', "line 3"),
        (CURSOR, '{\n  "mcpServers": {\n', "line 3"),
        (CURSOR, "{\n  'a': 1\n}", "line 2"),
        (CURSOR, '{\n<<<<<<< HEAD\n  "a": 1\n}', "line 2"),
        (CURSOR, "{}\n{}", "line 2"),
        (CURSOR, "{ /* never closed }", "line 1"),
        (CURSOR, "[]", "object"),
        (CURSOR, '{"mcpServers": []}', "mcpServers"),
        (CURSOR, "{}".encode("utf-16"), "UTF-8"),
        pytest.param(CURSOR, '{"a":' * 50_000, "deep", id="nested"),
        (TOML, 'a = 1\nmodel = "gpt', "line 2"),
        (TOML, "a = 1\n[mcp_servers.maps\n", "line 2"),
        (TOML, "a = 1\na = 2\n", "line 2"),
        (TOML, 'a = "C:\\Users\\me"\n', "line 1"),
        (TOML, 'mcp_servers = { maps = { command = "maps" } }\n', "inline"),
        (TOML, '[[mcp_servers]]\nname = "maps"\n', "mcp_servers"),
        (TOML, "# Zürich\n".encode("latin-1"), "UTF-8"),
    ],
)
def test_a_file_that_cannot_be_edited_is_named_with_the_cause_and_the_lines_to_add(
    acm, home, name, content, cause
):
    before = write(home / name, content).read_bytes()
    result = acm.json("setup", "codex", "cursor", code=1)
    assert (home / name).read_bytes() == before
    (refused,) = [file for file in result["files"] if "message" in file]
    reason, lines = refused["message"].split("\n", 1)
    assert refused["file"] == str(home / name)
    assert cause in reason
    (servers,) = parse(name, lines.encode()).values()
    assert "mcp" in servers["acm"]["args"]
    assert entry(home, "cursor" if name == TOML else "codex")  # the others go ahead


def test_a_read_only_file_is_left_alone_by_setup_and_by_remove(acm, home):
    path = write(home / TOML, PLAIN_TOML)
    for flags, advice in (([], "[mcp_servers.acm]"), (["--remove"], "by hand")):
        path.chmod(0o444)
        before = path.read_bytes()
        shown = acm("setup", *flags, code=1)
        assert all(words in shown for words in ("config.toml", "read-only", advice))
        assert (path.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o444)
        path.chmod(0o644)
        acm("setup", *flags)
    assert path.read_text() == PLAIN_TOML


def test_a_folder_in_a_files_place_is_reported(acm, home):
    (home / TOML).mkdir(parents=True)
    assert "folder" in acm("setup", code=1)


def test_remove_reports_a_file_that_was_broken_after_setup(acm, home):
    acm("setup", "cursor")
    broken = write(home / CURSOR, (home / CURSOR).read_text()[:-3]).read_bytes()
    assert "mcp.json" in acm("setup", "--remove", code=1)
    assert (home / CURSOR).read_bytes() == broken


# Generated files

WORDS = [
    "",
    "acm",
    "a b",
    "//",
    "/* x */",
    "#",
    '"',
    "'",
    "\\",
    "}",
    "],",
    "\n",
    "京都🚆",
    "\u2028",
    "[mcp_servers.acm]",
]
SERVER = {"command": 'it\'s "my" \\ 工具', "args": ["acm", "mcp"]}
HOOK = {"hooks": [{"type": "command", "command": "acm hook stop --harness claude"}]}


def some_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 2 else 3)
    if kind < 3:
        return rng.choice([True, -1, 2.5]) if kind == 0 else rng.choice(WORDS) + rng.choice(WORDS)
    parts = [some_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return parts if kind == 3 else dict(zip(rng.sample(WORDS, len(parts)), parts))


def some_jsonc(rng):
    gaps = rng.choice(
        [[""], [" ", "\n  "], ["", " ", "\n\t", "\n\n", ' // "a": {,\n', "/* ]\n} */"]]
    )

    def spelled(value):
        if not isinstance(value, (dict, list)):
            return json.dumps(value, ensure_ascii=rng.random() < 0.5)
        labels = (
            [f"{spelled(key)}{rng.choice(gaps)}:" for key in value]
            if isinstance(value, dict)
            else None
        )
        pairs = zip(labels, value.values()) if labels else (("", part) for part in value)
        parts = [
            rng.choice(gaps) + label + rng.choice(gaps) + spelled(part) + rng.choice(gaps)
            for label, part in pairs
        ]
        inside = ",".join(parts) + "," * bool(parts and rng.random() < 0.3) + rng.choice(gaps)
        return f"{{{inside}}}" if isinstance(value, dict) else f"[{inside}]"

    parts = {
        "mcpServers": {"maps": some_value(rng)},
        "hooks": {"Stop": [some_value(rng)]},
        "x": some_value(rng),
    }
    settings = dict(rng.sample(list(parts.items()), rng.randint(1, 3)))
    return rng.choice(gaps) + spelled(settings) + rng.choice(gaps)


def some_toml(rng):
    def quoted(text, long=False):
        forms = [
            json.dumps(text, ensure_ascii=False),
            *[f"'{text}'"] * ("'" not in text and "\n" not in text),
        ]
        forms += [
            '"""\n' + forms[0][1:-1].replace("\\\\", "\\u005c").replace("\\n", "\n") + '"""'
        ] * long
        return rng.choice(forms + [f"'''\n{text}'''"] * long)

    def key(*names):
        spelled = [
            name if name.isascii() and name.isidentifier() and rng.random() < 0.7 else quoted(name)
            for name in names
        ]
        return rng.choice([".", " . "]).join(spelled)

    def inline(value):
        if isinstance(value, dict):
            return (
                "{"
                + ", ".join(f"{key(name)} = {inline(part)}" for name, part in value.items())
                + "}"
            )
        if isinstance(value, list):
            return (
                "["
                + "".join(inline(part) + rng.choice([",", ",\n", ", # ]\n"]) for part in value)
                + "]"
            )
        return quoted(value, long=True) if isinstance(value, str) else json.dumps(value)

    def line(text):
        return (
            rng.choice(["", "", "\t", "\n", "# [mcp_servers.acm]\n"])
            + text
            + rng.choice(["\n", " # '\n"])
        )

    def pairs(*prefix):
        return "".join(
            line(f"{key(*prefix, name)} = {inline(some_value(rng))}")
            for name in rng.sample(WORDS[2:], 2)
        )

    tables = rng.sample(
        [("mcp_servers", "maps"), ("mcp_servers", "acm.x"), ("x", "mcp_servers", "acm"), ("y",)], 3
    )
    top = pairs() + (pairs(*tables.pop()) if rng.random() < 0.5 else "")
    return (
        top
        + "".join(line(f"[{key(*names)}]") + pairs() for names in tables)
        + line("[[z]]") * rng.randrange(3)
    )


def generated(name, seed):
    rng = random.Random(seed)
    for _ in range(100):
        text = some_toml(rng) if name == TOML else some_jsonc(rng)
        yield (
            rng,
            (
                rng.choice(["", "", "\ufeff"]) + text.replace("\n", rng.choice(["\n", "\r\n"]))
            ).encode(),
        )


def editing(name, wanted=True):
    """Return a function that puts our entries into a file's bytes, or takes them out."""
    keys = {("mcp_servers" if name == TOML else "mcpServers", "acm"): SERVER}
    lists = {} if name == TOML else {("hooks", "Stop"): [HOOK]}
    if not wanted:
        keys = dict.fromkeys(keys)
        lists = dict.fromkeys(lists)
    return lambda content: inner.with_settings(name, content, keys, lists)


def with_ours(name, content):
    settings = parse(name, content)
    settings.setdefault("mcp_servers" if name == TOML else "mcpServers", {})["acm"] = SERVER
    if name != TOML:
        settings.setdefault("hooks", {}).setdefault("Stop", []).append(HOOK)
    return settings


@pytest.mark.parametrize("name", [TOML, CURSOR])
@pytest.mark.parametrize("seed", range(3))
def test_generated_files_gain_exactly_our_entries_and_lose_exactly_them(name, seed):
    add, remove = editing(name), editing(name, wanted=False)
    for _, before in generated(name, seed):
        after = add(before)
        assert parse(name, after) == with_ours(name, before), before
        assert only_adds(before, after), before
        assert add(after) == after, before
        assert remove(after) == before
        assert remove(before) == before


@pytest.mark.parametrize("seed", range(3))
def test_generated_files_go_through_the_command_line(acm, home, seed):
    jsons = generated(CURSOR, f"cli {seed}")
    files = {name: next(jsons)[1] for name in JSON_FILES} | {
        TOML: next(generated(TOML, f"cli {seed}"))[1]
    }
    for name, content in files.items():
        write(home / name, content)
    before = traces(home)
    acm("setup")
    assert all(entry(home, agent) for agent in AGENTS)
    assert all(
        contains(parsed(home / name), parse(name, content)) for name, content in files.items()
    )
    assert {file["state"] for file in acm.json("setup")["files"]} == {"unchanged"}
    acm("setup", "--remove")
    assert traces(home) == before


def damaged(rng, content):
    at = rng.randrange(len(content))
    return rng.choice(
        [
            content[:at],
            content[:at] + content[at + 1 :],
            content[:at] + bytes([rng.choice(b"\"'{}[],=.#/\\\n\xff")]) + content[at:],
        ]
    )


@pytest.mark.parametrize("name", [TOML, CURSOR])
@pytest.mark.parametrize("seed", range(3))
def test_damaged_files_are_refused_just_when_they_do_not_parse(name, seed):
    add, outcomes = editing(name), set()
    for content in (damaged(rng, whole) for rng, whole in generated(name, seed) for _ in range(5)):
        try:
            expected = with_ours(name, content)
        except (ValueError, TypeError, AttributeError):  # malformed, or with a part of another type
            expected = None
        try:
            after = add(content)
        except inner.Refused:
            after = None
        assert (after is None) == (expected is None), content
        assert after is None or parse(name, after) == expected, content
        outcomes.add(after is None)
    assert outcomes == {True, False}
