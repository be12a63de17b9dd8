"""Real chats: facts kept in a handoff of 16,000 bytes, and questions that search answers.

Each chat is cut mid-turn, as by a usage limit, or at a turn's end. A fact is kept when its pattern
matches the handoff. The baseline has as many bytes: the user's messages cut to 500 characters each,
then the end of the dialogue. It takes both from acm's `read`. All chats are searched as one
project, and a hit answers a question when it is a message of the right chat that matches the
answer's pattern.
"""

import re
from pathlib import Path

from support.repos import git

from .place import read_json, server, workplace
from .published import PublishedChat

HANDOFF_BYTES = 16_000
BASELINE_REQUEST_CHARS = 500
HITS = 5


def flattened(value):
    """Return a result as one line of text, in which an exit code reads as "exit 2"."""
    if isinstance(value, list):
        return " ".join(flattened(item) for item in value)
    if isinstance(value, dict):
        items = [f"exit {item}" if key == "exit" else item for key, item in value.items()]
        return flattened(items)
    return " ".join(str(value).split())


def matches(pattern, result):
    """Return whether a label's pattern is found anywhere in a result."""
    return bool(re.search(pattern, flattened(result), re.IGNORECASE))


# Handoffs


def dialogue(client, chat):
    """Return what the user and the agent said, as a list of (role, text)."""
    said = []
    position = chat.id
    while position:
        page = client.call("read", id=position)
        for message in page["messages"]:
            if message["role"] in ("user", "assistant"):
                said.append((message["role"], message["text"]))
        position = page.get("next")
    return said


def baseline(said):
    """Return the baseline's handoff: the start of each request, then the end of the dialogue."""
    requests = [text[:BASELINE_REQUEST_CHARS] for role, text in said if role == "user"]
    asked = "\n".join(requests).encode()[-HANDOFF_BYTES:]
    whole = "\n".join(text for _, text in said).encode()
    room = HANDOFF_BYTES - len(asked)
    start = max(len(whole) - room, 0)
    return (asked + whole[start:]).decode(errors="ignore")


def handoff(acm, chat):
    """Return what a new chat gets from `resume`, on the branch where this one stopped."""
    git(acm.cwd, "symbolic-ref", "HEAD", f"refs/heads/{chat.branch}")
    with server(acm) as client:
        result = client.call("resume", chat=chat.id)
        assert len(client.text.encode()) <= HANDOFF_BYTES
    return result


def facts_kept(chats, handoffs):
    """Return, for each fact of each chat, whether that chat's handoff has it."""
    outcomes = []
    for chat, result in zip(chats, handoffs):
        for fact in chat.labels["facts"]:
            outcomes.append(matches(fact["regex"], result))
    return outcomes


# Search


def rank_of_answer(client, chat, question):
    """Return the rank, from 1, of the first hit that answers a question, or None if none does."""
    found = client.call("note_search", query=question["question"], limit=HITS)
    for rank, hit in enumerate(found.get("hits", []), 1):
        chat_id, _, position = hit["id"].partition("#")
        only_that_message = f"{hit['id']}-{position}"  # CHAT#12-12
        messages = client.call("read", id=only_that_message)["messages"]
        if chat_id == chat.id and matches(question["answer"], messages):
            return rank
    return None


def ranks_of_answers(client, chats):
    """Return the `rank_of_answer` for each question about each chat."""
    ranks = []
    for chat in chats:
        for question in chat.labels["questions"]:
            ranks.append(rank_of_answer(client, chat, question))
    return ranks


# Results


def report(name, outcomes):
    """Print how many of some outcomes are true."""
    successes = sum(outcomes)
    print(f"{name:26} {successes / len(outcomes):6.1%}  {successes} of {len(outcomes)}")


def main(options):
    """Score the labelled chats and print the figures. Without clones, say that it is skipped."""
    if not options.clones:
        print("Skipped: it needs --clones FOLDER. tests/README.md says what that holds.")
        return
    clones = Path(options.clones).resolve()
    all_labels = read_json(options.labels)
    with workplace() as acm, server(acm) as client:
        chats = [PublishedChat(labels, clones, acm.cwd) for labels in all_labels]
        acm("index")
        ranks = ranks_of_answers(client, chats)
        by_baseline = [baseline(dialogue(client, chat)) for chat in chats]
        by_acm = [handoff(acm, chat) for chat in chats]
    print(f"{len(chats)} chats")
    report("facts kept by acm", facts_kept(chats, by_acm))
    report("facts kept by the baseline", facts_kept(chats, by_baseline))
    report("answer is the first hit", [rank == 1 for rank in ranks])
    report("answer is in five hits", [rank is not None for rank in ranks])
