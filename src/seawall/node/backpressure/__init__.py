"""Makes writers wait while a feed has no room, on this node or on another."""
