from . import claude, codex, copilot, gemini, opencode

AGENTS = {
    "claude": claude,
    "codex": codex,
    "copilot": copilot,
    "gemini": gemini,
    "opencode": opencode,
}
