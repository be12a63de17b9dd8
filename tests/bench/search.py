"""Search: message Recall@5 on LoCoMo, through note_search.

Each conversation is loaded into a store of its own, as Claude chats with each message as
"Speaker: text".
"""

from collections import defaultdict
from datetime import datetime
from pathlib import Path
from statistics import mean

from support.chats import ClaudeChat

from .place import read_json, server, workplace

HITS = 5


class Dialogue(ClaudeChat):
    """Writes a line for each message. The two speakers take the user's and assistant's parts."""

    def turn(self, turn, ending):
        if turn["is_user"]:
            yield self.user(turn["text"])
        else:
            yield self.assistant({"type": "text", "text": turn["text"]}, "end_turn")


def as_turn(message, user):
    """Return a message as a Dialogue takes it. `user` is the speaker who has the user's part."""
    speaker = message["speaker"]
    return {"text": f"{speaker}: {message['text']}", "is_user": speaker == user}


def write_chats(conversation, project):
    """Write a conversation's chats. Return LoCoMo's id for each message, by acm's id for it."""
    first_speaker = conversation["chats"][0]["messages"][0]["speaker"]
    locomo_ids = {}
    for chat in conversation["chats"]:
        turns = [as_turn(message, first_speaker) for message in chat["messages"]]
        start = datetime.fromisoformat(chat["date"]).timestamp()
        written = Dialogue(project, turns, at=start)
        for position, message in enumerate(chat["messages"], 1):
            locomo_ids[f"{written.id}#{position}"] = message["id"]
    return locomo_ids


def recall_of(client, question, locomo_ids):
    """Return the share of a question's evidence that is among the first hits."""
    result = client.call("note_search", query=question["question"], limit=HITS)
    found = {locomo_ids[hit["id"]] for hit in result.get("hits", [])}
    evidence = set(question["evidence"])
    return len(evidence & found) / len(evidence)


def recalls_by_kind(conversations):
    """Return the recall of each question, in a list under its kind and in another under "all"."""
    recalls = defaultdict(list)
    for conversation in conversations:
        with workplace() as acm, server(acm) as client:
            locomo_ids = write_chats(conversation, acm.cwd)
            acm("index")
            for question in conversation["questions"]:
                recall = recall_of(client, question, locomo_ids)
                recalls["all"].append(recall)
                recalls[question["kind"]].append(recall)
    return recalls


def main(options):
    if not Path(options.locomo).exists():
        print(f"Skipped: there is no {options.locomo}. tests/README.md says what it holds.")
        return
    conversations = read_json(options.locomo)["conversations"]
    for kind, recalls in recalls_by_kind(conversations).items():
        print(f"{kind:12} {mean(recalls):6.1%} of {len(recalls)} questions")
