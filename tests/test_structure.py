"""acm.py keeps the shape that its docstring describes."""

import ast
import importlib.util
import re
import symtable
import sys
import sysconfig

from support.cli import ACM

SOURCE = ACM.read_text(encoding="utf-8")
TREE = ast.parse(SOURCE, feature_version=(3, 9))
SECTIONS = [
    "Basics", "Store", "Agents", "Memory", "Chats", "Handoff", "Jobs", "Search", "Operations", "Setup", "Front ends",
]  # fmt: skip


def sections():
    """The source of each, by name."""
    parts = re.split(r"(?m)^# =+\n# (.+)\n# =+\n", SOURCE)
    return dict(zip(parts[1::2], parts[2::2]))


def defined(source):
    return {symbol.get_name() for symbol in symtable.symtable(source, "acm", "exec").get_symbols() if symbol.is_local()}


def used(source):
    """The module's names that code refers to, in annotations too."""
    tables, names = [symtable.symtable(source, "acm", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names


def test_the_sections_stand_in_the_order_of_the_docstring():
    assert list(sections()) == SECTIONS
    assert re.findall(r"(?m)^    (\w+(?: ends)?)  ", ast.get_docstring(TREE)) == SECTIONS


def test_no_section_uses_a_name_from_one_below_it():
    sources = list(sections().items())
    for number, (name, source) in enumerate(sources):
        below = set().union(*(defined(later) for _, later in sources[number + 1 :]))
        assert used(source) & below == set(), name


def test_the_agents_know_nothing_of_the_store():
    assert used(sections()["Agents"]) & defined(sections()["Store"]) == set()


def test_the_front_ends_hold_no_sql():
    assert re.findall(r"\b(?:SELECT|INSERT|UPDATE|DELETE) ", sections()["Front ends"]) == []


def test_no_name_is_defined_twice():
    names = [node.name for node in TREE.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    assert sorted(name for name in set(names) if names.count(name) > 1) == []


def test_nothing_is_defined_in_vain():
    operations = {node.name for node in TREE.body if isinstance(node, ast.FunctionDef) and node.decorator_list}
    names = set().union(*map(defined, sections().values()))
    assert names - used("\n".join(sections().values())) - operations == set()


def is_standard(name):
    if hasattr(sys, "stdlib_module_names"):
        return name in sys.stdlib_module_names
    origin = importlib.util.find_spec(name).origin
    return origin == "built-in" or (origin.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in origin)


def test_only_the_standard_library_is_imported():
    nodes = list(ast.walk(TREE))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in names if not is_standard(name.partition(".")[0])} == set()
    assert not is_standard("pytest")
