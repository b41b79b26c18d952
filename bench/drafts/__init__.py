"""What guessing ahead gains, and what it costs where it fails."""
