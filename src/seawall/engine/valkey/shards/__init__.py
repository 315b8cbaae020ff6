"""What a node knows of each primary: its connections, its memory, and which of its replicas count as copies."""
