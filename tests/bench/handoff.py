"""Handoff: planted facts kept in 16,000 bytes.

A fact is kept when its text is in the result word for word. The baseline keeps the user's and the
agent's messages from the head and the tail of the chat, in as many bytes.
"""

from support.chats import ClaudeChat, CodexChat

from .place import server, workplace
from .planted import SECRET, cases_in

SETS = ("handoff_first", "handoff_dev", "handoff_languages")
FORMS = {"acm, Claude form": ClaudeChat, "acm, Codex form": CodexChat}
HANDOFF_BYTES = 16_000


def strings(value):
    """Return all the values in a result as one text, each on a new line."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return "\n".join(strings(item) for item in value)
    return str(value)


def head_and_tail(turns):
    """Return the baseline's handoff: the start and the end of what was said."""
    messages = []
    for turn in turns:
        messages.append(turn.get("user", ""))
        messages.append(turn.get("assistant", ""))
    said = "\n".join(messages).encode()
    half = HANDOFF_BYTES // 2
    return (said[:half] + b"\n" + said[-half:]).decode(errors="ignore")


def handoffs_of(cases):
    """Return each case's handoff as text, in a list under the label of the way it was made."""
    handoffs = {"head and tail": [head_and_tail(turns) for _, turns in cases]}
    with workplace() as acm, server(acm) as client:
        for label, form in FORMS.items():
            chats = [form(acm.cwd, turns, case["ends"]) for case, turns in cases]
            handoffs[label] = [strings(client.call("resume", chat=chat.id)) for chat in chats]
    return handoffs


def count_kept_facts(case, text):
    return sum(fact["text"] in text for fact in case["keep"])


def count_unreversed(case, text):
    """Return how many decisions a handoff has without their later reversal."""
    return sum(decision in text and reversal not in text for decision, reversal in case["reversed"])


def score(cases, texts):
    """Return, in words, how a set's handoffs did."""
    facts = 0
    kept = 0
    unreversed = 0
    secrets = 0
    for (case, _), text in zip(cases, texts):
        facts += len(case["keep"])
        kept += count_kept_facts(case, text)
        unreversed += count_unreversed(case, text)
        if SECRET in text:
            secrets += 1
    return f"{kept:2}/{facts} facts, {unreversed} without reversal, {secrets} secrets"


def main(_options):
    for name in SETS:
        cases = cases_in(name)
        handoffs = handoffs_of(cases)
        for label, texts in handoffs.items():
            print(f"{name:17} {label:17} {score(cases, texts)}")
