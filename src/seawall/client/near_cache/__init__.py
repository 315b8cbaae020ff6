"""Map entries cached in the client's process, and the invalidations that keep them fresh."""
