"""The guide at the top of acm.py says all that the file can run, write, delete and send."""

import ast
import functools
import re

import pytest

from support.outline import (
    GUIDE,
    SOURCE,
    TREE,
    functions,
    imported_modules,
    names_in,
    sections,
    strings_in,
)

FUNCTIONS = functions(TREE)
BASICS = functions(ast.parse(sections()["Basics"]))

# What the standard library does each with. A function of Basics that uses one is as good as one.
PRIMITIVES = {
    "runs": r"subprocess\.(run|Popen|call|check_\w+|get\w+)|os\.(exec|spawn|posix_spawn|kill)\w*"
    r"|os\.(system|popen|fork|startfile)",
    "writes": r"os\.(makedirs|mkdir|mkfifo|symlink|link|rename|renames|replace|chmod|chown|utime)"
    r"|os\.truncate|shutil\.(copy\w*|move)|tempfile\.\w+|sqlite3\.connect"
    r"|\w+\.private_opener",
    "deletes": r"os\.(remove|removedirs|unlink|rmdir)|shutil\.rmtree",
}
# These use one for an end of their own, which the map gives once: git and ps are run, a database is
# opened to be read, a file is made deletable, and a draft or a dead lease is removed.
SELF_CONTAINED = {
    "runs": {"Git.run", "Process.ps_rows"},
    "writes": {"SqliteFile.connect_unchecked", "SqliteFile.exclusive_lock", "File.delete"},
    "deletes": {"File.write_atomic", "Lease.is_held"},
}
GIT_WRITES = """
add am apply branch checkout checkout-index cherry-pick clean commit commit-tree gc merge mv prune
read-tree rebase reset restore revert rm switch tag update-index update-ref worktree write-tree
"""
GIT_CONNECTS = "clone fetch ls-remote pull push submodule"
HARMLESS_MODULES = """
__future__ argparse collections collections.abc contextlib ctypes datetime difflib fcntl fnmatch
functools gc hashlib heapq importlib itertools json marshal math mmap msvcrt os queue re select
shlex shutil signal sqlite3 struct subprocess sys tempfile termios textwrap threading time traceback
typing unicodedata urllib.parse uuid zlib
"""


def names_under(verb):
    """Return the functions and classes that one part of the trust map names."""
    part = re.search(rf"(?s)\nIt {verb}:\n(.*?)(?:\n\n|\Z)", GUIDE)[1]
    return set(re.findall(r"`([\w.]+)`", part))


def opens_for_writing(function):
    for call in ast.walk(function):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "open":
            path, *rest = map(ast.unparse, call.args)
            if rest not in ([], ["'rb'"]) and path != "os.devnull":
                return True
    return False


def git_words(function):
    """Return the words that a function may give to git; none if it does not run git."""
    if names_in(function) & {"Git", "git", "self.git", "self.git_lines"}:
        return set(strings_in(function))
    return set()


def is_among(tool, names):
    """Return whether some names hold a function of Basics. A method may follow any object."""
    parameters = [parameter.arg for parameter in BASICS[tool].args.args]
    if parameters[:1] == ["self"]:
        method = tool.partition(".")[2]
        return any(name.endswith(f".{method}") for name in names)
    return tool in names


@functools.cache
def doers(verb):
    """Return the functions below Basics that run, write or delete something."""
    tools = set()

    def does_it(function):
        names = names_in(function)
        if verb == "writes" and opens_for_writing(function):
            return True
        if any(is_among(tool, names) for tool in tools):
            return True
        return any(re.fullmatch(PRIMITIVES[verb], name) for name in names)

    while more := {name for name in BASICS if does_it(BASICS[name])} - tools - SELF_CONTAINED[verb]:
        tools |= more
    found = {name for name in FUNCTIONS.keys() - BASICS.keys() if does_it(FUNCTIONS[name])}
    if verb == "writes":
        for name in FUNCTIONS.keys() - BASICS.keys():
            if git_words(FUNCTIONS[name]) & set(GIT_WRITES.split()):
                found.add(name)
    return found


def stands_for(name, function):
    return function == name or function.startswith(f"{name}.")


@pytest.mark.parametrize("verb", PRIMITIVES)
def test_whatever_does_it_is_in_the_map(verb):
    named = names_under(verb)
    missing = [one for one in doers(verb) if not any(stands_for(name, one) for name in named)]
    assert missing == []


@pytest.mark.parametrize("verb", PRIMITIVES)
def test_whatever_is_in_the_map_does_it(verb):
    found = doers(verb) | SELF_CONTAINED[verb]
    idle = [name for name in names_under(verb) if not any(stands_for(name, one) for one in found)]
    assert idle == []


def test_nothing_can_reach_a_network():
    assert imported_modules() - set(HARMLESS_MODULES.split()) == set()
    for name, function in FUNCTIONS.items():
        assert git_words(function) & set(GIT_CONNECTS.split()) == set(), name


def test_every_way_of_redacting_is_in_the_map():
    assert {name for name in FUNCTIONS if name.startswith("redact")} <= names_under("redacts")


def test_every_tool_that_a_model_has_is_in_the_map(connect):
    listed = re.search(r"It gives a model these tools: ([^.]+)", GUIDE)[1]
    assert set(re.findall(r"\w+", listed)) - {"and"} == set(connect().tools())


def test_every_name_in_the_guide_exists():
    defined = FUNCTIONS.keys() | set(re.findall(r"(?m)^(?:class )?([A-Z]\w+)", SOURCE))
    assert set(re.findall(r"`([\w.]+)`", GUIDE)) - defined == set()
