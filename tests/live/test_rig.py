"""The rig itself: each real agent follows a script, cut off from the network."""

import os
import socket

import pytest

from rig import PREFIX
from support.live import HEADLESS


@pytest.mark.parametrize("agent", HEADLESS)
def test_agent_writes_a_file_and_takes_a_follow_up(rig, project, agent):
    first = rig.run(agent, "Plan the trip to 京都.", "@write plan.md Day 1: Nara", "@say Written.")
    assert (project / "plan.md").read_text() == "Day 1: Nara\n"
    assert first.answer == "Written."

    second = rig.run(agent, "@say Still here.", resume=first.chat)
    assert (second.chat, second.answer) == (first.chat, "Still here.")
    assert "Plan the trip to 京都." in second.sent


def test_agents_share_the_tests_namespace_and_path(rig, sandbox):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    path = rig.run("codex", "@shell echo $PATH").answer.split(":")
    assert str(sandbox.bin) in path
    assert all(folder.startswith(str(PREFIX)) for folder in path), path
    namespace = rig.run("claude", "@shell readlink /proc/self/ns/net").answer
    assert namespace == os.readlink("/proc/thread-self/ns/net")
