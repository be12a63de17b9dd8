"""pi, through an OpenAI-compatible chat provider. It has no to-do tool, so no @plan."""

from pathlib import Path

from . import opencode
from .common import merge

PACKAGE = "@earendil-works/pi-coding-agent@1.10.0"
respond = opencode.respond


def configure(home: Path, url: str) -> dict[str, str]:
    """Add the scripted model to its own, and make that the default. Return its variables."""
    provider = {
        "baseUrl": f"{url}/v1",
        "api": "openai-completions",
        "apiKey": "dummy",
        "models": [{"id": "scripted"}],
    }
    merge(home / ".pi/agent/models.json", providers={"rig": provider})
    merge(home / ".pi/agent/settings.json", defaultProvider="rig", defaultModel="scripted")
    return {"PI_OFFLINE": "1"}
