"""What HTTP and WebSocket clients send and receive: requests, responses, events and tickets."""
