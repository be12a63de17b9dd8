"""The model-written chats guard the handoff's scorer; the real chats' benchmark is repeatable."""

import argparse
import json

import pytest

from bench import handoff, real_chats
from support.chats import ClaudeChat, CodexChat
from support.repos import commit, git, make_repo


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
def test_long_chats_keep_their_facts_and_each_decision_its_reversal(connect, project, form):
    client = connect("copilot")
    facts, lost, unreversed = [], [], []
    for case, turns in (pair for name in handoff.SETS for pair in handoff.cases_in(name)):
        text = handoff.strings(client.call("resume", chat=form(project, turns, case["ends"]).id))
        facts += case["keep"]
        lost += [fact["text"] for fact in case["keep"] if fact["text"] not in text]
        unreversed += [
            first for first, second in case["reversed"] if first in text and second not in text
        ]
        assert handoff.SECRET not in text
    assert len(facts) == 144
    assert len(lost) <= 0.05 * len(facts), lost
    assert unreversed == []


def published(clones, chat, cut, lines):
    """Commit a chat to a repository, mirror that among the clones, and return labels for it."""
    origin = make_repo(clones.parent / chat.id)
    commit(origin, {"chat.jsonl": chat.path.read_text()})
    git(clones, "clone", "--quiet", "--mirror", origin)
    return {
        "agent": "claude" if isinstance(chat, ClaudeChat) else "codex",
        "repo": f"someone/{chat.id}",
        "blob": git(origin, "rev-parse", "HEAD:chat.jsonl").strip(),
        "cut": cut,
        "lines": lines,
        "facts": [
            {"regex": "ferry to Naoshima"},
            {"regex": "make fares exit 2"},
            {"regex": "said after the cut"},
        ],
        "questions": [
            {"question": "which ferry", "answer": "Naoshima"},
            {"question": "hotel", "answer": "Naoshima"},
        ],
    }


def test_the_real_chats_benchmark_scores_chats_from_a_folder_of_clones(project, tmp_path, capsys):
    clones = tmp_path / "clones"
    clones.mkdir()
    labels = []
    for form, cut in ((ClaudeChat, "mid"), (CodexChat, "turn")):
        chat = form(
            project,
            [
                {
                    "user": "Book the ferry to Naoshima.",
                    "actions": [{"run": "make fares", "exit": 2}],
                }
            ],
        )
        lines = chat.path.read_text().count("\n")
        chat.add([{"user": "This was said after the cut."}])
        labels.append(published(clones, chat, cut, lines))
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    real_chats.main(argparse.Namespace(clones=clones, labels=tmp_path / "labels.json"))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "2 chats",
        "facts kept by acm 66.7% 4 of 6",
        "facts kept by the baseline 33.3% 2 of 6",
        "answer is the first hit 25.0% 1 of 4",
        "answer is in five hits 50.0% 2 of 4",
    ]
