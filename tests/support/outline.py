"""acm.py as a text: its guide, its sections and its functions, without running it."""

import ast
import functools
import re

from .cli import ACM

SOURCE = ACM.read_text(encoding="utf-8")
TREE = ast.parse(SOURCE, feature_version=(3, 9))
GUIDE = ast.get_docstring(TREE)


def sections():
    """Return the source of each section, by its name."""
    parts = re.split(r"(?m)^# =+\n# (.+)\n# =+\n", SOURCE)
    return dict(zip(parts[1::2], parts[2::2]))


def functions(tree):
    """Return the functions and methods in some parsed source, by names such as `Merge.swap`."""
    found = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.ClassDef):
            methods = (method for method in node.body if isinstance(method, ast.FunctionDef))
            found |= {f"{node.name}.{method.name}": method for method in methods}
    return found


@functools.cache
def names_in(node):
    """Return the names that some code mentions, dotted ones such as `os.remove` too."""
    return set(map(dotted, ast.walk(node))) - {""}


def dotted(node):
    """Return a name with its attributes, or "". Anything else before a dot counts as ""."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


@functools.cache
def strings_in(node):
    """Return the string literals in some code, without its docstrings."""
    docstrings = {part.value for part in ast.walk(node) if isinstance(part, ast.Expr)}
    constants = (part for part in ast.walk(node) if isinstance(part, ast.Constant))
    return [one.value for one in constants if isinstance(one.value, str) and one not in docstrings]


@functools.cache
def imported_modules():
    nodes = list(ast.walk(TREE))
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names
