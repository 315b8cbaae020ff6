"""Decides where copies and slots belong, and by which steps they get there. Nothing here does I/O."""
