"""What a node measures and reports: traffic, hot keys, lag and alerts."""
