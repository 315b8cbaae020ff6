"""The `cached` decorator, which stores a function's results in the fabric and computes each once."""
