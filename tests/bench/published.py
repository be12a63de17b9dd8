"""Chats that people have published in git repositories, put where their agents would have them."""

import json
import re
import subprocess
from pathlib import Path

from support.chats import CodexChat
from support.samples import claude_slug
from support.sandbox import throwaway_home


def find_blob(clones, repo, blob):
    """Read a git object's bytes from the repository's clone, one or two levels below a folder."""
    name = repo.partition("/")[2]
    for clone in [*Path(clones).glob(f"*{name}*"), *Path(clones).glob(f"*{name}/*")]:
        shown = subprocess.run(["git", "-C", clone, "cat-file", "blob", blob], capture_output=True)
        if shown.returncode == 0:
            return shown.stdout
    raise SystemExit(
        f"{clones} has no clone of {repo} that holds {blob}. Use `git clone --mirror`."
    )


class PublishedChat:
    """A labelled chat, cut where its labels say and moved into a project.

    It has an `id` and a `branch`.
    """

    def __init__(self, labels, clones, project):
        self.labels = labels
        whole = find_blob(clones, labels["repo"], labels["blob"]).decode(errors="replace")
        lines = [line for line in whole.split("\n") if line.strip()]
        self.text = "\n".join(lines[: labels["lines"]]) + "\n"
        self.text = self.text.replace(self.values("cwd")[0], str(project))
        self.branch = ["main", *filter(None, self.values("gitBranch"))][-1]
        if labels["agent"] == "codex":
            self.id = json.loads(lines[0])["payload"]["id"]
            path = (
                throwaway_home()
                / f".codex/sessions/2026/01/01/rollout-2026-01-01T00-00-00-{self.id}.jsonl"
            )
        else:
            self.id = self.values("sessionId")[-1]
            path = throwaway_home() / ".claude/projects" / claude_slug(project) / f"{self.id}.jsonl"
        if labels["cut"] == "mid":
            self.text += json.dumps(self.usage_limit()) + "\n"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text, encoding="utf-8")

    def values(self, key):
        return re.findall(rf'"{key}": ?"([^"]*)"', self.text)

    def usage_limit(self):
        """The row with which its agent would stop at the limit."""
        row = {"timestamp": self.values("timestamp")[-1]}
        if self.labels["agent"] == "codex":
            return row | {
                "type": "event_msg",
                "payload": {"type": "error", "message": CodexChat.LIMIT},
            }
        message = {"model": "<synthetic>", "content": "You've hit your 5-hour limit"}
        return row | {"type": "assistant", "message": message, "error": "rate_limit"}
