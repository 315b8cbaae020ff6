"""A node's settings, and how they are read from flags, files and the environment."""
