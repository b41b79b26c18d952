"""The limits of docs/api.md, measured on the real binary."""
