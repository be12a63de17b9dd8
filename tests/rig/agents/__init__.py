"""The agents that the rig runs, by the names of their commands."""

from . import claude, codex, copilot, gemini, kilo, opencode, pi

AGENTS = {
    "claude": claude,
    "codex": codex,
    "copilot": copilot,
    "gemini": gemini,
    "kilo": kilo,
    "opencode": opencode,
    "pi": pi,
}
PACKAGES = [agent.PACKAGE for agent in AGENTS.values()] + [opencode.PACKAGE_2]
