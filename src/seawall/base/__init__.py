"""Small mechanisms that every layer uses, and that know nothing of maps, feeds or protocols."""
