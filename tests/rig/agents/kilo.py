"""Kilo CLI, a fork of OpenCode 1.x with the same wire and tools."""

from pathlib import Path

from . import opencode

PACKAGE = f"@kilocode/cli-{opencode.PLATFORM}@7.7.9"
PROGRAM = f"@kilocode/cli-{opencode.PLATFORM}/bin/kilo"
respond = opencode.respond


def configure(home: Path, url: str) -> dict[str, str]:
    """Write its settings, and the mark without which it would allow all shell commands in them."""
    opencode.write_config(home / ".config/kilo/config.json", url)
    (home / ".config/kilo/.bash-permission-migrated").touch()
    return {"KILO_DISABLE_MODELS_FETCH": "1", "KILO_TELEMETRY_LEVEL": "off"}
