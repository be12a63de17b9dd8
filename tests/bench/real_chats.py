"""Real chats: facts kept in a handoff of 16,000 bytes, and questions that search answers.

Each chat is cut mid-turn, as by a usage limit, or at a turn's end. A fact is kept when its pattern
matches the handoff. The baseline has as many bytes: the user's messages cut to 500 characters each,
then the end of the dialogue. It takes both from acm's `read`. All chats are searched as one
project, and a hit answers a question when it is a message of the right chat that matches the
answer's pattern.
"""

import json
import re
from pathlib import Path

from support.repos import git

from .place import server, workplace
from .published import PublishedChat

ROOM = 16_000


def flattened(value):
    """A result as one line of text."""
    if isinstance(value, dict):
        value = [f"exit {item}" if key == "exit" else item for key, item in value.items()]
    if isinstance(value, list):
        return " ".join(map(flattened, value))
    return " ".join(str(value).split())


def matches(pattern, value):
    return bool(re.search(pattern, flattened(value), re.IGNORECASE))


def dialogue(client, chat):
    """What the user and the agent said, as (role, text)."""
    said = []
    position = chat.id
    while position:
        page = client.call("read", id=position)
        said += [
            (one["role"], one["text"])
            for one in page["messages"]
            if one["role"] in ("user", "assistant")
        ]
        position = page.get("next")
    return said


def baseline(said):
    asked = "\n".join(text[:500] for role, text in said if role == "user").encode()[-ROOM:]
    whole = "\n".join(text for _, text in said).encode()
    end = whole[max(len(whole) + len(asked) - ROOM, 0) :]
    return (asked + end).decode(errors="ignore")


def handoff(acm, chat):
    """What a new chat gets, on the branch where this one stopped."""
    git(acm.cwd, "symbolic-ref", "HEAD", f"refs/heads/{chat.branch}")
    with server(acm) as client:
        result = client.call("resume", chat=chat.id)
        assert len(client.text.encode()) <= ROOM
    return result


def rank_of_answer(client, chat, question):
    """From 1 to 5, or None."""
    hits = client.call("note_search", query=question["question"], limit=5).get("hits", [])
    for rank, hit in enumerate(hits, 1):
        chat_id, _, position = hit["id"].partition("#")
        message = client.call("read", id=f"{hit['id']}-{position}")["messages"]
        if chat_id == chat.id and matches(question["answer"], message):
            return rank
    return None


def report(name, outcomes):
    print(f"{name:26} {sum(outcomes) / len(outcomes):6.1%}  {sum(outcomes)} of {len(outcomes)}")


def main(options):
    if not options.clones:
        print("Skipped: it needs --clones FOLDER. tests/README.md says what that holds.")
        return
    clones = Path(options.clones).resolve()
    labelled = json.loads(Path(options.labels).read_text(encoding="utf-8"))
    with workplace() as acm, server(acm) as client:
        chats = [PublishedChat(labels, clones, acm.cwd) for labels in labelled]
        acm("index")
        ranks = [
            rank_of_answer(client, chat, question)
            for chat in chats
            for question in chat.labels["questions"]
        ]
        by_baseline = [baseline(dialogue(client, chat)) for chat in chats]
        by_acm = [handoff(acm, chat) for chat in chats]
    print(f"{len(chats)} chats")
    for name, results in (
        ("facts kept by acm", by_acm),
        ("facts kept by the baseline", by_baseline),
    ):
        pairs = zip(labelled, results)
        report(
            name,
            [
                matches(fact["regex"], result)
                for labels, result in pairs
                for fact in labels["facts"]
            ],
        )
    report("answer is the first hit", [rank == 1 for rank in ranks])
    report("answer is in five hits", [rank is not None for rank in ranks])
