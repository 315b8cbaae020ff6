"""A node's listeners and settings."""
