"""The RESP port and its connections, which the Redis protocol and the native one share."""
