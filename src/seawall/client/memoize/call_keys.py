"""The key for a call of a cached function: the same in every process, and different for different arguments."""

import copy
import dataclasses
import datetime
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from inspect import Parameter
from pathlib import PosixPath, PurePath, PurePosixPath
from typing import Any
from uuid import UUID

import msgspec

from seawall.base.limits import MAX_LABEL_BYTES
from seawall.base.names import CACHED_PREFIX
from seawall.client.codec import to_bytes
from seawall.client.memoize.signatures import signature_of
from seawall.errors import Invalid

SHOWN = 160
"""Arguments that take more characters than this are cut, and followed by a hash of them all."""

_PLAIN = frozenset([type(None), bool, float, str, bytes])
_NAMED = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
_BY_TEXT = frozenset([Decimal, UUID, PosixPath, PurePosixPath, datetime.date, datetime.timedelta, complex, range])


class _Unfit(Exception):
    """Carries a value that cannot be part of a key."""


class CallKeys:
    """Makes the keys for one function's calls."""

    def __init__(self, function: Callable[..., Any], name: str, ignore: Iterable[str]) -> None:
        self._name, self._signature = name, signature_of(function)
        self._prefix = CACHED_PREFIX + ascii(to_bytes(name, "name", MAX_LABEL_BYTES))[2:-1].encode()
        self._ignored = frozenset(ignore)
        parameters = self._signature.parameters.values()
        self._positional = [each.name for each in parameters if each.kind == Parameter.POSITIONAL_OR_KEYWORD]
        self._defaults = {each.name: each.default for each in parameters if each.kind in _NAMED}
        self._required = {name for name, default in self._defaults.items() if default is Parameter.empty}
        if "(" in name or not name:
            raise Invalid(f"a cached function's name is not empty and has no bracket, unlike {name!r}")
        if unknown := self._ignored - self._signature.parameters.keys():
            raise Invalid(f"{name} has no argument {min(unknown, key=repr)!r} to ignore")

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any], partly: bool = False) -> bytes:
        """The key for a call. With `partly`, the ignored arguments may be left out, as for `invalidate`."""
        arguments = self._by_name(args, kwargs, partly)
        text = ",".join([self._argument(name, value) for name, value in arguments.items() if name not in self._ignored])
        if len(text) > SHOWN:
            text = f"#{sha256(text.encode()).hexdigest()},{text[: SHOWN // 2]}"
        return b"%b(%b)" % (self._prefix, text.encode())

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any], partly: bool) -> dict[str, Any]:
        """Every argument of a call, with defaults, in the signature's order.

        `Signature.bind` takes longer than the rest of the key, so it gets only unusual signatures and wrong calls.
        """
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(given) == len(args) + len(kwargs) and given.keys() >= self._required:
            arguments = self._defaults | given
            if len(arguments) == len(self._defaults) == len(self._signature.parameters):
                return arguments
        bound = (self._signature.bind_partial if partly else self._signature.bind)(*args, **kwargs)
        bound.apply_defaults()
        if partly and (missing := self._signature.parameters.keys() - bound.arguments.keys() - self._ignored):
            raise TypeError(f"missing a required argument: {min(missing)!r}")
        return bound.arguments

    def copied(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call, with a deep copy of each argument that is part of its key."""
        bound = self._signature.bind(*args, **kwargs)
        for name in bound.arguments.keys() - self._ignored:
            bound.arguments[name] = copy.deepcopy(bound.arguments[name])
        return bound.args, bound.kwargs

    def _argument(self, name: str, value: Any) -> str:
        try:
            return f"{name}={_spelt(value)}"
        except _Unfit as unfit:
            culprit = type(unfit.args[0]).__qualname__
            what = f"is a {culprit}" if unfit.args[0] is value else f"({type(value).__qualname__}) holds a {culprit}"
        except RecursionError:
            what = f"({type(value).__qualname__}) holds itself, or is nested too deeply"
        raise Invalid(
            f"the argument {name!r} of {self._name} {what}, which cannot be part of a key: "
            f"pass plain data, or if the result does not depend on it, add ignore=[{name!r}]"
        )


def full_name(thing: Any) -> str:
    """The module and qualified name. A script's module is named as if it were imported, since all are `__main__`."""
    module = thing.__module__
    if module in ("__main__", "__mp_main__") and (main := sys.modules.get(module)):
        spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", "__main__")
        module = spec.name if spec else PurePath(file).stem
    return f"{module}.{thing.__qualname__}"


def _spelt(value: Any) -> str:
    """A value as canonical text. Types are matched exactly, since a subclass may hold more than its base shows."""
    kind = type(value)
    if kind in _PLAIN:
        return ascii(value)
    if kind is int:
        return str(value) if value.bit_length() < 1000 else hex(value)
    if kind in (list, tuple):
        return f"{kind.__name__}({','.join(map(_spelt, value))})"
    if kind in (set, frozenset):
        return f"{kind.__name__}({','.join(sorted(map(_spelt, value)))})"
    if kind is dict:
        return f"{{{','.join(sorted(f'{_spelt(key)}:{_spelt(item)}' for key, item in value.items()))}}}"
    if kind is OrderedDict:
        return f"OrderedDict({_spelt(list(value.items()))})"
    if kind in _BY_TEXT:
        return f"{kind.__name__}({str(value)!a})"
    if kind in (datetime.datetime, datetime.time):
        zone = getattr(value.tzinfo, "key", None) or value.tzname()
        return f"{kind.__name__}({value.isoformat()!a},{zone!a},{value.fold})"
    if isinstance(value, Enum):
        return f"{full_name(kind)}({value.value if value.name is None else value.name!a})"
    return f"{full_name(kind)}({','.join(f'{name}={_spelt(getattr(value, name))}' for name in _fields(value))})"


def _fields(value: Any) -> Iterable[str]:
    """The field names of a record. Raises `_Unfit` for anything else, or a record with extra attributes."""
    names: Iterable[str]
    if isinstance(value, msgspec.Struct):
        names = value.__struct_fields__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        names = value._fields
    else:
        raise _Unfit(value)
    if getattr(value, "__dict__", {}).keys() - names:
        raise _Unfit(value)
    return names
