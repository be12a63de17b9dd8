"""Fetch Node and the pinned agents."""

import os
import re
import shutil
import subprocess

from . import PREFIX
from .agents import PACKAGES
from .stage import NODE, Unavailable, loopback_only, missing_packages

NODE_VERSION = 24


def install():
    """Put in PREFIX whichever of Node and the agents are not there."""
    with loopback_only():  # fail before the download, not after
        pass
    if not NODE.exists():
        install_node()
    if missing_packages():
        install_agents()


def install_node():
    """Link to the Node on PATH if it is new enough and has npm; else fetch one."""
    node = shutil.which("node")
    npm = shutil.which("npm")
    if node and npm and major_version(node) >= NODE_VERSION:
        NODE.parent.mkdir(parents=True, exist_ok=True)
        NODE.symlink_to(node)
        NODE.with_name("npm").symlink_to(npm)
    else:
        fetch_node()


def major_version(node):
    """Return 24 for a Node that says "v24.1.0", and 0 for one that gives no version."""
    output = subprocess.run([node, "--version"], capture_output=True, text=True).stdout
    digits = re.match(r"v?(\d*)", output)[1]
    return int(digits or 0)


def fetch_node():
    """Install Node from conda-forge."""
    if not shutil.which("micromamba"):
        raise Unavailable(
            f"there is no Node {NODE_VERSION} with npm on PATH, and no micromamba to fetch it"
        )
    create = ["micromamba", "create", "-y", "-q", "-p", PREFIX / "node"]
    subprocess.run([*create, "-c", "conda-forge", f"nodejs={NODE_VERSION}"], check=True)


def install_agents():
    """Install the pinned packages with npm."""
    # npm keeps the caller's environment for its registry settings, but install scripts get a
    # home of their own.
    home = PREFIX / "install-home"
    home.mkdir(parents=True, exist_ok=True)
    env = dict(os.environ)
    env.setdefault("npm_config_userconfig", os.path.expanduser("~/.npmrc"))
    env["HOME"] = str(home)
    env["PATH"] = f"{NODE.parent}:{env['PATH']}"
    options = ["--no-audit", "--no-fund", "--save-exact", "--prefix", PREFIX / "agents"]
    subprocess.run(["npm", "install", *options, *PACKAGES], env=env, check=True)
    shutil.rmtree(home)
