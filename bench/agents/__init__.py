"""Runs the real Codex, Claude Code and OpenCode against snapserve. See scripts/check-agents."""
