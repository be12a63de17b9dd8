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
    names = parts[1::2]
    sources = parts[2::2]
    return dict(zip(names, sources))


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
    """Return the names of the modules that acm.py imports, wherever it does so."""
    names = set()
    for node in ast.walk(TREE):
        if isinstance(node, ast.ImportFrom):
            names.add(node.module)
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names
