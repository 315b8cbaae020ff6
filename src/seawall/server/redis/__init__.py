"""The Redis protocol: its session and its commands."""
