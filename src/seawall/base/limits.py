"""The fixed limits on what a client may send. docs/guarantees.md states them for users."""

KIB = 1024
MIB = 1024 * KIB

MAX_VALUE = 64 * MIB
MAX_KEY = 64 * KIB  # also the name of a map or topic, and a pattern
MAX_LABEL = 256  # a receiver's name, role or durable id
MAX_REQUEST = 128 * MIB
MAX_ARGUMENTS = 2_100_000  # a million pairs, and some to spare
MAX_INLINE = 64 * KIB
MAX_REQUEST_BEFORE_AUTH = 16 * KIB
MAX_TIMEOUT = 300.0
MAX_WINDOW = 65_536
MAX_UNTAKEN_BYTES = MIB
DATABASES = 16
MAX_LIMITER_NAME = 256
MAX_CALLER = 256
