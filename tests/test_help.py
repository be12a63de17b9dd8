"""--help, and the pointers for a word that is not a command."""

import re
import shlex

import pytest

from support.screen import on_terminal, width_of, without_colours
from support.sharing import texts

COMMANDS = """
resume search chats read log usage note mark notes share tidy review delegate job jobs wait watch
setup config doctor import completion backup forget restore context record mcp hook index status
""".split()  # noqa: SIM905
FOR_MODELS = r"\b[Tt]he user\b|note_add|note_search|delegate_wait|repo_path|`next`|`check`"


def examples_in(text):
    return re.findall(r"(?m)^  \$ acm (.*)", text)


@pytest.mark.empty_home
def test_help_lists_every_command_with_the_plumbing_last(acm, home):
    shown = acm("--help")
    assert re.findall(r"(?m)^  (\w+) +\S", shown) == COMMANDS
    assert acm("-h") == acm("help") == shown
    assert re.fullmatch(r"acm \d+\.\d+\.\d+\n", acm("--version"))
    assert "acm setup" in acm()
    assert list(home.iterdir()) == []


def test_each_group_has_examples_and_fits_a_narrow_terminal(acm):
    shown = without_colours(on_terminal(acm, "--help"))
    groups = [block for block in shown.split("\n\n") if re.search(r"(?m)^  \w+  ", block)]
    assert [len(examples_in(group)) for group in groups] == [2] * 6
    assert all(group in acm("--help") for group in groups)  # none of their lines had to be folded
    assert max(map(width_of, shown.splitlines())) <= 80


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.empty_home
def test_every_command_has_help_for_people(acm, home, command):
    done = acm.run(command, "--help")
    assert done.stdout.startswith(f"usage: acm {command} ")
    assert acm("help", command) == done.stdout
    for flag in ("--home", "--profile", "--repo", "--harness"):
        assert flag in done.stdout
    assert ("--json" in done.stdout) == (command != "watch")  # which refuses it
    assert not re.search(FOR_MODELS, done.stdout)
    assert not re.search(r"(?m)^  (--[\w-]+ ?)?\S*$", done.stdout)  # one that is not explained
    assert (done.stderr, list(home.iterdir())) == ("", [])


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"watch"}))
def test_the_examples_are_commands_that_acm_takes(acm, command):
    examples = examples_in(acm(command, "--help"))
    assert examples
    for example in examples:
        words = shlex.split(example.partition(" > ")[0])
        done = acm.run(*words, code=None)
        assert words[0] == command
        assert done.returncode in (0, 1), done.stderr


def test_help_after_the_end_of_the_flags_is_text(acm):
    acm("note", "--", "--help")
    assert texts(acm) == ["--help"]


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("write", "note"),
        ("snapshot", "backup"),
        ("install", "setup"),
        ("serve", "mcp"),
        ("recent", "log"),
        ("health", "doctor"),
        ("recall", "search"),
        ("delete", "forget"),
        ("uninstall", "setup --remove"),
        ("unshare", "share --off"),
        ("serach", "search"),
    ],
)
def test_a_word_that_is_no_command_gets_a_pointer(acm, word, meant):
    for line in ([word], [word, "some", "words"], [word, "--help"]):
        assert f"Did you mean `acm {meant}`?" in acm.run(*line, code=2).stderr


def test_so_does_a_verb_after_notes(acm):
    assert 'Did you mean `acm note "TEXT"`?' in acm.run("notes", "add", "Tabs", code=2).stderr


@pytest.mark.parametrize(
    ("line", "meant"),
    [("list", "notes"), ("add Tabs", 'note "TEXT"'), ("search tabs", "search WORDS")],
)
def test_a_subcommand_of_note_is_not_saved_as_one(acm, line, meant):
    assert f"`acm {meant}`" in acm.run("note", *line.split(), code=2).stderr
    assert texts(acm) == []


def test_such_a_word_can_still_be_saved(acm):
    acm("note", "--", "list")
    acm("note", "list the files first")
    assert texts(acm) == ["list", "list the files first"]


def test_review_with_nothing_to_accept_points_to_code_review(acm):
    assert "`acm delegate AGENT --review`" in acm("review")
    assert "`acm delegate AGENT --review`" in acm.run("review", "main", code=1).stderr


@pytest.mark.parametrize("line", ["job merge", "mark pinned"])
def test_a_missing_id_is_not_blamed_on_the_word_after_it(acm, line):
    assert "ID is required" in acm.run(*line.split(), code=2).stderr


def test_only_a_flag_that_the_command_would_take_is_suggested(acm):
    assert "`--scope project`" in acm.run("setup", "--project", code=2).stderr
    assert "`--remove`" in acm.run("setup", "--uninstall", code=2).stderr
    assert "--scope global" not in acm.run("setup", "--global", code=2).stderr
