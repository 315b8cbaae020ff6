"""What is stored of a fabric as a whole: its format, how many copies a write needs, and the bounds on its logs.

Any node may trim any log, so all must keep to the same bounds. A field that a stored fabric config lacks has its
default.
"""

import msgspec

from seawall.base.quantities import exact_duration, exact_size
from seawall.engine.bounds import LogBounds
from seawall.errors import StorageError

FORMAT = 1


class FabricConfig(LogBounds, frozen=True, kw_only=True):
    format: int = FORMAT
    copies: int = 2


def encode(config: FabricConfig) -> bytes:
    return msgspec.json.encode(config)


def decode(stored: bytes) -> FabricConfig:
    try:
        config = msgspec.json.decode(stored, type=FabricConfig)
    except msgspec.DecodeError as error:
        raise StorageError(f"the fabric's record in Valkey is damaged: {error}") from None
    if config.format != FORMAT:
        raise StorageError(
            f"the fabric in Valkey has format {config.format}, and this Seawall knows {FORMAT}: upgrade it"
        )
    return config


def written(name: str, value: float) -> str:
    """A field's value, as its setting would be written."""
    if name.endswith("_bytes"):
        return exact_size(int(value))
    return exact_duration(value) if name.endswith("_age") else str(value)
