"""Windows CPython under Wine: a drive C:, and acm's command line on it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from rig import PREFIX

from .cli import Cli
from .mcp import Client
from .sandbox import SYSTEM_PATH
from .warm import pipe

USER = "Zoë O'Hara"
PYTHON_FOLDER = "Program Files/Python311"
POWERSHELL = PREFIX / "powershell/powershell/pwsh"
GIT = os.environ.get("WINDOWS_GIT")  # a folder with git.exe and its libraries
PACKAGES = {
    # From 3.12 on, os.getppid needs a function that Wine 8 lacks.
    "windows-python": ["--platform", "win-64", "python=3.11"],
    "powershell": ["powershell"],
}
DOTNET = {
    "DOTNET_ROOT": str(PREFIX / "powershell/lib/dotnet"),
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
    "POWERSHELL_TELEMETRY_OPTOUT": "1",
}


def install():
    """Fetch Windows's Python and Linux's PowerShell from conda-forge, if they are not there."""
    for name, wanted in PACKAGES.items():
        if not (PREFIX / name / "conda-meta").exists():
            create = ["micromamba", "create", "-y", "-q", "-c", "conda-forge", "-p", PREFIX / name]
            subprocess.run([*create, *wanted], check=True)


class Machine:
    """A Wine prefix. Its paths are given as Linux sees them; `spelled` gives Windows's view."""

    def __init__(self, prefix):
        self.prefix = prefix
        self.drive = prefix / "drive_c"
        self.home = self.drive / "users" / USER
        self.python = self.drive / PYTHON_FOLDER / "python.exe"
        self.programs = self.home / "npm"  # on PATH
        self.wine = shutil.which("wine", path=SYSTEM_PATH)
        assert self.wine, "Wine is not installed"

    def variables(self):
        """Return the variables that Wine needs in order to run in this prefix."""
        return {
            "PATH": SYSTEM_PATH,  # for Wine's own scripts; Windows's is WINEPATH
            "USER": USER,
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml=",
            "WINEPATH": ";".join(map(self.spelled, (self.programs, self.libraries()))),
        }

    def libraries(self):
        return self.python.parent / "Library/bin"

    def spelled(self, path):
        """Return a path on the drive as Windows writes it."""
        return str(PureWindowsPath("C:/", Path(path).relative_to(self.drive)))

    def host(self, *command):
        """Run one of Wine's own programs. Those that it leaves running keep no pipe open."""
        nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, env=os.environ | self.variables(), timeout=120, **nowhere)

    def make(self):
        """Make the prefix, with Python in it and no drive that leads out."""
        self.host("wineboot", "--init")
        self.host("winecfg", "-v", "win10")
        self.switch_off()
        (self.prefix / "dosdevices/z:").unlink()
        shutil.copytree(PREFIX / "windows-python", self.python.parent)

    def switch_on(self):
        """Start Wine's server, which stays until `switch_off`."""
        self.host("wineserver", "--persistent")
        self.host("wineboot")

    def switch_off(self):
        """End every process at once, as a power cut does."""
        self.host("wineserver", "--kill")
        self.host("wineserver", "--wait")

    def start(self, *command, cwd=None, **options):
        """Return a running Windows program. Python takes only pipes for its standard streams."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        env = os.environ | self.variables()
        return subprocess.Popen([self.wine, *command], cwd=cwd or self.home, env=env, **pipes)

    def evaluate(self, code, *arguments):
        """Return what some Python prints there."""
        python = self.start(self.python, "-c", code, *map(str, arguments))
        output, errors = python.communicate(timeout=60)
        assert python.returncode == 0, errors
        return output.decode()


@dataclass(frozen=True)
class WindowsCli(Cli):
    """acm's command line on a Machine. With a `command`, it starts that in place of acm.py."""

    machine: Machine = None
    command: tuple = ()

    def argv(self, *args):
        if self.command:
            return [self.machine.wine, *self.command]
        start = [self.machine.wine, self.machine.python, self.machine.spelled(self.script)]
        return [*map(str, start), *self.words(*args)]

    def environment(self):
        return super().environment() | self.machine.variables()

    def execute(self, args, data):
        """Run a command. Under Wine a detached process keeps stderr, so its end is not awaited."""
        errors, their_errors = pipe()
        with errors, their_errors:
            options = {"cwd": self.cwd, "env": self.environment(), "timeout": self.timeout}
            streams = {"input": data, "stdout": subprocess.PIPE, "stderr": their_errors}
            done = subprocess.run(self.argv(*args), **streams, **options)
            os.set_blocking(errors.fileno(), False)
            done.stderr = errors.read() or b""
        return done

    def connect(self, agent):
        """Return a client of its server, which names the project as that agent does."""
        client = Client(self, agent, roots=[])
        client.spelled = self.machine.spelled
        return client

    def serve(self, *args, stderr):
        """Return a running server. Its errors come through a pipe, which Python needs there."""
        copying = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=stderr)
        with copying.stdin:
            return self.start(*args, stderr=copying.stdin)
