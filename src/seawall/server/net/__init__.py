"""What every protocol over TCP shares: listeners, the connection limit, and the buffered socket with its states."""
