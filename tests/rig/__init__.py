"""Run the real coding agents against a scripted model (script.py).

They run in a throwaway home with no network.

Each agents/NAME.py supplies one agent:

    PACKAGE                                    its npm package, pinned
    configure(home, url) -> dict               write its config files; return its variables
    respond(path, body) -> Reply               its vendor's wire format
    PROGRAM                                    optional: its path in node_modules
    quota_headers(status) -> dict              optional: how its vendor reports `script.QUOTA`

What several of them need is in agents/common.py.
"""

import os
from pathlib import Path

# 2.4 GB. Not under /tmp, since homes are made in it too and Codex's sandbox may write to /tmp.
PREFIX = Path(os.environ.get("RIG_PREFIX") or "/var/tmp/acm-cache/rig").resolve()
