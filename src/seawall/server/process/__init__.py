"""The node as a process: starting and stopping, workers and logs."""
