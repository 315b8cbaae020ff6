"""The node as a process: starting and stopping, workers, logs and file descriptors."""
