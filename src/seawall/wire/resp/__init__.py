"""RESP, the protocol of Redis, on which the native protocol is also built. The encoders are the package's own names."""

from seawall.wire.resp.encoding import *  # noqa: F403
