"""The README says what acm does: its examples are run, and its list of setup's files is checked."""

import re
import shlex
import time

import pytest

from support import standin as do
from support.chats import CodexChat
from support.repos import make_repo, write
from support.sandbox import TESTS
from support.screen import on_terminal

README = (TESTS.parent / "README.md").read_text(encoding="utf-8")
ID = r"\b[nj]_[0-9a-f]{4,12}\b|(?<=--resume )\S+"


def worked_examples():
    """Return each command of the README's terminal sessions, with the output that it shows."""
    examples = []
    for _, session in re.findall(r"(?ms)^(`{3,})console\n(.*?)^\1$", README):
        pieces = re.split(r"(?m)^\$ acm (.*)\n", session)
        examples += zip(pieces[1::2], pieces[2::2])
    return examples


@pytest.fixture
def shop(acm, home, standin):
    """Return the command line in the examples' project, where Codex has just hit its limit."""
    folder = make_repo(home / "shop")
    write(folder / "refund.py", "def refund(cents):\n    return cents / 2\n")
    failing = {"run": "pytest", "output": "1 failed, 19 passed", "exit": 1}
    request = "Add refunds. Amounts are integer cents."
    turn = {"user": request, "actions": [{"edit": "refund.py"}, failing]}
    chat = "01997a2b-6c1e-7d40-9b3f-52e8a1c47d06"
    CodexChat(folder, [turn], "limit", id=chat, at=time.time() - 310)
    mend = do.edit("refund.py", "def refund(cents):\n    return cents // 2\n")
    answer = do.say("Refunds now round to whole cents.")
    standin("opencode", mend, do.command("pytest", "20 passed", 0), answer, chat="ses_4b7e")
    standin("claude", do.say("The rounding is right. I found no faults."))
    return acm.using(cwd=folder, env={"NO_COLOR": 1})


def test_the_worked_examples_print_what_they_show(shop):
    """Ids are random, so each that the README shows stands for the one printed in its place."""
    real = {}

    def with_real_ids(text):
        return re.sub(ID, lambda shown: real.get(shown[0][:6], shown[0])[: len(shown[0])], text)

    examples = worked_examples()
    assert len(examples) == 7
    for line, shown in examples:
        printed = on_terminal(shop, *shlex.split(with_real_ids(line)))
        for shown_id, printed_id in zip(re.findall(ID, shown), re.findall(ID, printed)):
            real.setdefault(shown_id[:6], printed_id)
        assert printed.rstrip() == with_real_ids(shown).rstrip(), line


def test_the_other_commands_in_it_are_ones_that_acm_takes(acm):
    blocks = "\n".join(re.findall(r"(?ms)^```sh\n(.*?)^```", README))
    lines = re.findall(r"(?m)^acm (.*?)(?: >.*| +#.*)?$", blocks)
    assert len(lines) > 20
    for line in lines:
        assert acm.run(*shlex.split(line), code=None).returncode in (0, 1), line


def test_it_lists_the_very_files_that_setup_writes(acm, home):
    agents = ["codex", "claude", "cursor", "opencode", "gemini", "copilot", "vscode", "kilo", "pi"]
    written = {file["file"] for file in acm.json("setup", *agents)["files"]}
    section = README.partition("## What setup writes")[2].partition("\n## ")[0]
    listed = re.findall(r"(?m)^\|[^|]*\| `~/(.*?)` \|", section)
    assert {str(home / name) for name in listed} == written


def test_its_links_lead_to_its_headings():
    headings = re.findall(r"(?m)^#+ (.*)", README)
    anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    assert set(re.findall(r"\]\(#(.*?)\)", README)) - anchors == set()
