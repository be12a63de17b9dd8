"""From tests/:

python -m rig install           put Node and the agents' own npm packages in $RIG_PREFIX,
                                if they are not there
python -m rig run COMMAND...    run COMMAND (bash, say) with the agents on PATH,
                                in a home that is then removed
"""

import shutil
import subprocess
import sys

from support.sandbox import Sandbox

from .install import install
from .stage import Unavailable, new_root, stage


def run(command):
    """Run a command on a stage of its own. Return its exit code."""
    root = new_root()
    try:
        with Sandbox(root) as sandbox, stage(sandbox):
            return subprocess.call(command)
    finally:
        shutil.rmtree(root)


def main(args):
    """Do what the arguments ask. Return what to exit with: a code, a message, or None."""
    try:
        if args == ["install"]:
            return install()
        if len(args) > 1 and args[0] == "run":
            return run(args[1:])
        return __doc__
    except (Unavailable, subprocess.CalledProcessError) as problem:
        return f"The live tests cannot run here: {problem}"


sys.exit(main(sys.argv[1:]))
