"""The client's side of a feed: subscribing, buffering events, acknowledging them, and mirroring a map."""
