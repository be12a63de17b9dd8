"""Fetch Node and the pinned agents."""

import os
import re
import shutil
import subprocess

from . import PREFIX
from .agents import PACKAGES
from .stage import NODE, Unavailable, loopback_only, missing_packages

NODE_VERSION = 24


def install_node():
    if node := shutil.which("node"):
        version = subprocess.run([node, "--version"], capture_output=True, text=True).stdout
        if (npm := shutil.which("npm")) and int(
            re.match(r"v?(\d*)", version)[1] or 0
        ) >= NODE_VERSION:
            NODE.parent.mkdir(parents=True, exist_ok=True)
            NODE.symlink_to(node)
            NODE.with_name("npm").symlink_to(npm)
            return
    if not shutil.which("micromamba"):
        raise Unavailable(
            f"there is no Node {NODE_VERSION} with npm on PATH, and no micromamba to fetch it"
        )
    create = [
        "micromamba",
        "create",
        "-y",
        "-q",
        "-p",
        PREFIX / "node",
        "-c",
        "conda-forge",
        f"nodejs={NODE_VERSION}",
    ]
    subprocess.run(create, check=True)


def install():
    with loopback_only():  # fail before the download, not after
        pass
    if not NODE.exists():
        install_node()
    if missing_packages():
        # npm keeps the caller's environment for its registry settings, but install scripts get a
        # home of their own.
        home = PREFIX / "install-home"
        home.mkdir(parents=True, exist_ok=True)
        env = {
            "npm_config_userconfig": os.path.expanduser("~/.npmrc"),
            **os.environ,
            "HOME": str(home),
        }
        env["PATH"] = f"{NODE.parent}:{env['PATH']}"
        npm = [
            "npm",
            "install",
            "--no-audit",
            "--no-fund",
            "--save-exact",
            "--prefix",
            PREFIX / "agents",
        ]
        subprocess.run([*npm, *PACKAGES], env=env, check=True)
        shutil.rmtree(home)
