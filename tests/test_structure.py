"""acm.py keeps the shape that its guide describes."""

import ast
import functools
import importlib.util
import re
import symtable
import sys
import sysconfig

from support import inner
from support.faults import query, under
from support.outline import GUIDE, SOURCE, TREE, imported_modules, names_in, sections, strings_in

SECTIONS = [
    "Basics", "Store", "Agents", "Projects", "Notes", "Chats", "Handoff", "Jobs", "Search", "News",
    "Upkeep", "Setup", "Views", "Operations", "Front ends",
]  # fmt: skip
OWNERS = {
    "Settings SettingValues": "settings",
    "Tombstones": "tombstones",
    "Projects": "projects aliases",
    "Sessions": "members job_chats",
    "Threads": "threads timeline continuations",
    "Holds": "holds",
    "Edits": "edits",
    "Notes": "notes marks",
    "Endings": "endings",
    "NoteFiles": "note_files",
    "Citations": "citations",
    "Proposals": "proposals",
    "Records": "records",
    "WordIndex": "documents document_words",
    "SharedFile": "listings",
    "Archive": "bookmarks roots chats events event_words",
    "Usage": "usage limits",
    "Jobs": "jobs",
}
# These work on all the tables at once, or on other programs' databases.
ACROSS_TABLES = """
Database ProjectRows LoosePages Salvage Documents Quotations RowEraser Snapshot BackupWriter Backups
OldStore OlderStore SqliteFile MEMORY_MIGRATIONS CHATS_MIGRATIONS TABLES
"""
SQL = r"\b(?:SELECT|INSERT|UPDATE|DELETE|REPLACE INTO) "
ROW_CALL = r"\.(?:insert|update)\(\s*[\"'](\w+)[\"']"  # db.insert("notes", …)


@functools.cache
def defined(source):
    return {
        symbol.get_name()
        for symbol in symtable.symtable(source, "acm", "exec").get_symbols()
        if symbol.is_local()
    }


def used(source):
    """The module's names that code refers to, in annotations too."""
    tables, names = [symtable.symtable(source, "acm", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {
            symbol.get_name()
            for symbol in table.get_symbols()
            if symbol.is_global() and symbol.is_referenced()
        }
    return names


def test_the_sections_stand_in_the_order_of_the_docstring():
    assert list(sections()) == SECTIONS
    assert re.findall(r"(?m)^    ([A-Z]\w+(?: ends)?)  ", GUIDE) == SECTIONS


def test_no_section_uses_a_name_from_one_below_it():
    owners_on_the_call = r"(?s)    # The owners of the tables\..*?\n\n\n"
    sources = [(name, re.sub(owners_on_the_call, "", code)) for name, code in sections().items()]
    for number, (name, source) in enumerate(sources):
        below = set().union(*(defined(later) for _, later in sources[number + 1 :]))
        assert used(source) & below == set(), name


def test_the_agents_know_nothing_of_the_store():
    assert used(sections()["Agents"]) & defined(sections()["Store"]) == set()


def test_only_basics_asks_which_platform_this_is():
    asking = r"sys\.platform|os\.name\b"
    assert [name for name, source in sections().items() if re.search(asking, source)] == ["Basics"]


def top_level_name(node):
    return (
        ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")
    )


def test_only_the_owners_of_tables_hold_sql():
    holders = set()
    for section, source in sections().items():
        for node in ast.parse(source).body:
            has_sql = any(re.search(SQL, text) for text in strings_in(node))
            if section != "Agents" and (has_sql or re.search(ROW_CALL, ast.unparse(node))):
                holders.add(top_level_name(node))
    assert holders - set(" ".join(OWNERS).split()) - set(ACROSS_TABLES.split()) == set()


def test_each_table_is_changed_only_by_its_owner():
    in_sql = r"(?:INTO|UPDATE(?: OR \w+)?|DELETE FROM) (\w+)"
    for classes, tables in OWNERS.items():
        changed = set()
        for name in classes.split():
            source = re.search(rf"(?s)\nclass {name}:.*?\n\n\n", SOURCE)[0]
            changed.update(re.findall(in_sql, source), re.findall(ROW_CALL, source))
        assert changed - {"SET"} == set(tables.split()), classes


def test_every_table_of_the_memory_has_a_policy(acm, state):
    acm.json("note", "The ferry leaves at nine.")
    tables = query(state / "memory.sqlite3", "SELECT name FROM sqlite_master WHERE type = 'table'")
    ours = {name for name in tables if not name.startswith(("sqlite_", "document_words_"))}
    assert ours == inner.tables_with_a_policy()


def is_operation(function):
    return any("operation" in names_in(decorator) for decorator in function.decorator_list)


def test_a_function_outside_a_class_is_an_operation_or_a_helper_without_effects():
    effects = r"Call|Store|Database|Options|\w*File|Folder|Lease|Program|Process|Git|open|print"
    with_effects = set()
    for node in TREE.body:
        is_helper = isinstance(node, ast.FunctionDef) and not is_operation(node)
        if is_helper and any(re.fullmatch(effects, name) for name in names_in(node)):
            with_effects.add(node.name)
    assert with_effects == {"prepare_project", "main"}


def test_no_name_is_defined_twice():
    names = [node.name for node in TREE.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    assert sorted(name for name in set(names) if names.count(name) > 1) == []


def test_nothing_is_defined_in_vain():
    operations = {
        node.name for node in TREE.body if isinstance(node, ast.FunctionDef) and node.decorator_list
    }
    names = set().union(*map(defined, sections().values()))
    assert names - used("\n".join(sections().values())) - operations == set()


def unnamed_numbers(node, is_named=False):
    """Yield the line of each number over 3 that no assignment, keyword or default gives a name."""
    if isinstance(node, ast.Constant):
        is_number = type(node.value) in (int, float)
        if is_number and node.value not in (0, 1, 2, 3) and not is_named:
            yield node.lineno
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.keyword, ast.arguments)):
        is_named = True
    elif not isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Tuple, ast.Dict)):
        is_named = False
    for child in ast.iter_child_nodes(node):
        yield from unnamed_numbers(child, is_named)


def test_numbers_have_names():
    sample = "ROOM = 4 * KILOBYTE\nwait(seconds=5)\nshown = clip(text, 80)\nstart = text[:200]"
    assert list(unnamed_numbers(ast.parse(sample))) == [3, 4]
    for source in sections().values():
        lines = source.split("\n")
        assert [lines[number - 1] for number in unnamed_numbers(ast.parse(source))] == []


def is_standard(name):
    if hasattr(sys, "stdlib_module_names"):
        return name in sys.stdlib_module_names
    if name == "msvcrt":  # which only Windows's Python can find
        return True
    origin = importlib.util.find_spec(name).origin
    return origin == "built-in" or (
        origin.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in origin
    )


def test_only_the_standard_library_is_imported():
    names = imported_modules()
    assert {name for name in names if not is_standard(name.partition(".")[0])} == set()
    assert not is_standard("pytest")


def test_slow_modules_are_not_imported_at_the_start(acm):
    slow = ["argparse", "datetime", "hashlib", "sqlite3", "subprocess"]
    without_them = f"import sys\nsys.modules.update(dict.fromkeys({slow}))"
    assert under(acm.using(launcher=None), without_them)("--version").startswith("acm ")
