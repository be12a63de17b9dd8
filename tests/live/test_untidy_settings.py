"""Each real agent starts on untidy settings that setup has edited, and has acm's tools."""

import json
import re

import pytest

from support.live import HEADLESS, call
from support.repos import write
from support.settings import SERVERS, parsed, traces

TOML = (
    '# My settings\ndeveloper_instructions = """\n[mcp_servers.acm]\nBe brief.\n"""\n'
    "mcp_servers.\"maps\".command = 'true'\nmcp_servers.maps.enabled = false\n\n"
    '[projects]\n\t"/trips/Zürich" = { trust_level = "trusted" } # the end'
)


def untidy(agent, path):
    """As untidy as that agent itself allows, keeping what the rig has put there."""
    if path.suffix == ".toml":
        return (path.read_text() + TOML).replace("\n", "\r\n")
    text = json.dumps(
        (parsed(path) if path.exists() else {}) | {SERVERS[agent][2]: {}}, indent="\t"
    )
    if agent in ("opencode", "kilo"):
        text = "\ufeff" + re.sub(r"\n}$", ',\n\t"permission": "allow",\n}', text)
    if agent in ("opencode", "kilo", "gemini"):
        text = text.replace("{\n", "{ // mine }\n", 1).replace("{}", "{ /* none yet */ }")
    return text.replace("\n", "\r\n")


@pytest.mark.parametrize("agent", HEADLESS)
def test_the_agent_starts_and_has_the_tools(acm, rig, home, agent):
    path = home / SERVERS[agent][0]
    write(path, untidy(agent, path))
    before = traces(home)
    acm("setup", agent)
    assert {file["state"] for file in acm.json("setup", agent)["files"]} == {"unchanged"}
    acm("setup", agent, "--remove")
    assert traces(home) == before

    acm("setup", agent)
    note = acm.json("note", "Trains leave at nine")
    hits = rig.run(agent, call("note_search", query="trains")).result["hits"]
    assert note["id"] in [hit["id"] for hit in hits]
