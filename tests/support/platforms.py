"""Tell acm that it runs on macOS or Windows. All else stays Linux's."""

from .faults import under

NPM_SHIM = (
    '@ECHO off\r\nIF EXIST "%dp0%\\node.exe" (\r\n  SET "_prog=%dp0%\\node.exe"\r\n)\r\n'
    'endLocal & goto #_undefined_# 2>NUL || title %COMSPEC% & "%_prog%"'
    '  "%dp0%\\node_modules\\tool\\{}" %*\r\n'
)
NO_PROC = """\
import os
exists = os.path.exists
os.path.exists = lambda path: not str(path).startswith("/proc") and exists(path)
"""
# On macOS acm adds these to PATH, and no test may find the machine's own agents there.
NO_SYSTEM_PROGRAMS = """\
isdir = os.path.isdir
os.path.isdir = lambda path: path not in ("/usr/local/bin", "/opt/homebrew/bin") and isdir(path)
"""
CREATION_FLAGS = """\
import subprocess
start = subprocess.Popen.__init__
subprocess.Popen.__init__ = lambda *given, creationflags=0, **options: start(*given, **options)
"""
DIFFERENCES = {"win32": NO_PROC + CREATION_FLAGS, "darwin": NO_PROC + NO_SYSTEM_PROGRAMS}


def on(platform, acm):
    """Return a Cli that shows another platform's name to acm alone.

    The standard library would look for modules that are not here.
    """
    disguise = f"""\
import builtins, sys
class Disguised:
    platform = {platform!r}
    def __getattr__(self, name):
        return getattr(sys, name)
def disguising(name, scope=None, *rest, real=builtins.__import__, **options):
    ours = (scope or {{}}).get("__file__") == {str(acm.script)!r}
    if ours and name == "fcntl" and Disguised.platform == "win32":
        raise ImportError(name)
    return Disguised() if ours and name == "sys" else real(name, scope, *rest, **options)
builtins.__import__ = disguising
"""
    return under(acm.using(launcher=None), disguise + DIFFERENCES.get(platform, ""))
