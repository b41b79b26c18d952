"""Measures snapserve beside llama-server, and writes the figures of docs/performance.md."""
