"""Chats that people have published in git repositories, put where their agents would have them."""

import json
import re
import subprocess
from pathlib import Path

from support.chats import CodexChat
from support.samples import claude_slug
from support.sandbox import throwaway_home


def find_blob(clones, repo, blob):
    """Return a git object's bytes from the repository's clone, one or two levels below a folder."""
    name = repo.partition("/")[2]
    folder = Path(clones)
    candidates = [*folder.glob(f"*{name}*"), *folder.glob(f"*{name}/*")]
    for clone in candidates:
        shown = subprocess.run(["git", "-C", clone, "cat-file", "blob", blob], capture_output=True)
        if shown.returncode == 0:
            return shown.stdout
    raise SystemExit(
        f"{clones} has no clone of {repo} that holds {blob}. Use `git clone --mirror`."
    )


class PublishedChat:
    """Writes a labelled chat into the home, cut where its labels say and moved into a project.

    It has an `id`, and the `branch` on which it stopped.
    """

    def __init__(self, labels, clones, project):
        """Write the transcript. One that is cut mid-turn ends at a usage limit."""
        self.labels = labels
        self.is_codex = labels["agent"] == "codex"
        whole = find_blob(clones, labels["repo"], labels["blob"]).decode(errors="replace")
        lines = [line for line in whole.split("\n") if line.strip()]
        self.text = "\n".join(lines[: labels["lines"]]) + "\n"

        original_folder = self.values("cwd")[0]
        self.text = self.text.replace(original_folder, str(project))
        self.branch = self.last_branch()
        if self.is_codex:
            self.id = json.loads(lines[0])["payload"]["id"]
        else:
            self.id = self.values("sessionId")[-1]
        if labels["cut"] == "mid":
            self.text += json.dumps(self.usage_limit()) + "\n"

        path = self.locate(project)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text, encoding="utf-8")

    def values(self, key):
        """Return every string that the transcript has under a key, in order."""
        return re.findall(rf'"{key}": ?"([^"]*)"', self.text)  # "cwd": "/work/app"

    def last_branch(self):
        """Return the last branch that the transcript names, or "main" if it names none."""
        branches = [branch for branch in self.values("gitBranch") if branch]
        if branches:
            return branches[-1]
        return "main"

    def locate(self, project):
        """Return the path at which its agent would keep the transcript."""
        home = throwaway_home()
        if self.is_codex:
            return home / f".codex/sessions/2026/01/01/rollout-2026-01-01T00-00-00-{self.id}.jsonl"
        return home / ".claude/projects" / claude_slug(project) / f"{self.id}.jsonl"

    def usage_limit(self):
        """Return the record with which its agent would stop at the limit."""
        timestamp = self.values("timestamp")[-1]
        if self.is_codex:
            return {
                "timestamp": timestamp,
                "type": "event_msg",
                "payload": {"type": "error", "message": CodexChat.LIMIT},
            }
        return {
            "timestamp": timestamp,
            "type": "assistant",
            "message": {"model": "<synthetic>", "content": "You've hit your 5-hour limit"},
            "error": "rate_limit",
        }
