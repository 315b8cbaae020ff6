"""What is let in, and when: limits for each caller, and a gate that adapts. It does no I/O."""
