"""The fixed limits on what a client may send. docs/guarantees.md states them for users."""

KIB = 1024
MIB = 1024 * KIB

MAX_VALUE_BYTES = 64 * MIB
MAX_KEY_BYTES = 64 * KIB  # also the name of a map or topic, and a pattern
MAX_LABEL_BYTES = 256  # a receiver's name, role or durable id
MAX_REQUEST_BYTES = 128 * MIB
MAX_ARGUMENTS = 2_100_000  # a million pairs, and some to spare
MAX_INLINE_BYTES = 64 * KIB
MAX_REQUEST_BEFORE_AUTH_BYTES = 16 * KIB
MAX_TIMEOUT_S = 300.0
MAX_WINDOW = 65_536
MAX_UNTAKEN_BYTES = MIB
DATABASES = 16
MAX_LIMITER_NAME_BYTES = 256
MAX_CALLER_BYTES = 256
