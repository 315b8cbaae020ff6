"""Subscriptions whose messages come by UDP. Only `subscription` does I/O."""
