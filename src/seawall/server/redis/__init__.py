"""The Redis protocol.

`keys`, `pubsub`, `control` and `transactions` declare the commands, and `table` finds them by name. A connection is one
object in three layers: `Pipeline` orders its replies, `RedisClient` adds the state that commands use, and
`RedisSession` adds the loop that takes commands from the socket.
"""
