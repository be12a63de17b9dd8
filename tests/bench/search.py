"""Search: message Recall@5 on LoCoMo, through note_search.

Each conversation is loaded into a store of its own, as Claude chats with each message as
"Speaker: text".
"""

import json
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from statistics import mean

from support.chats import ClaudeChat

from .place import server, workplace


class Dialogue(ClaudeChat):
    """One line for each message, the two speakers taking the user's and the assistant's parts."""

    def turn(self, turn, ending):
        if turn["first_speaker"]:
            yield self.user(turn["text"])
        else:
            yield self.assistant({"type": "text", "text": turn["text"]}, "end_turn")


def load(conversation, project):
    """Gives each message's label by its position."""
    labels, first = {}, conversation["chats"][0]["messages"][0]["speaker"]
    for chat in conversation["chats"]:
        messages = chat["messages"]
        turns = [
            {"text": f"{m['speaker']}: {m['text']}", "first_speaker": m["speaker"] == first}
            for m in messages
        ]
        written = Dialogue(project, turns, at=datetime.fromisoformat(chat["date"]).timestamp())
        labels |= {f"{written.id}#{n}": message["id"] for n, message in enumerate(messages, 1)}
    return labels


def main(options):
    if not Path(options.locomo).exists():
        print(f"Skipped: there is no {options.locomo}. tests/README.md says what it holds.")
        return
    recalls = defaultdict(list)
    for conversation in json.loads(Path(options.locomo).read_text(encoding="utf-8"))[
        "conversations"
    ]:
        with workplace() as acm, server(acm) as client:
            labels = load(conversation, acm.cwd)
            acm("index")
            for question in conversation["questions"]:
                hits = client.call("note_search", query=question["question"], limit=5).get(
                    "hits", []
                )
                evidence = set(question["evidence"])
                recall = len(evidence & {labels[hit["id"]] for hit in hits}) / len(evidence)
                for kind in ("all", question["kind"]):
                    recalls[kind].append(recall)
    for kind, values in recalls.items():
        print(f"{kind:12} {mean(values):6.1%} of {len(values)} questions")
