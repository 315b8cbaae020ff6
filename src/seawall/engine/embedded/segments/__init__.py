"""The commit log: segment files, the runs of events in them, and the indexes that find those runs."""
