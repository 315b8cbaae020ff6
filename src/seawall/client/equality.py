"""Whether a value that was decoded is the one that was encoded.

`==` answers that for most types, and is fast. It does not for a record class (a dataclass, an attrs class or a msgspec
struct) that has no equality, or one that leaves fields out. Those are compared field by field.
"""

import dataclasses
from typing import Any, NamedTuple

import msgspec
import msgspec.inspect


class Change(NamedTuple):
    """The first part of a value that did not come back."""

    path: str
    """Such as `['rows'][0].id`. It is empty for the value as a whole."""
    before: Any
    after: Any


def has_full_equality(annotation: Any) -> bool:
    """Whether `==` compares every field of every record class that the annotation can decode to."""
    try:
        parts: list[Any] = [msgspec.inspect.type_info(annotation)]
    except TypeError:
        return False
    seen = set()  # a class may refer to itself
    while parts:
        if isinstance(part := parts.pop(), tuple):
            parts += part
        elif isinstance(part, msgspec.Struct) and id(part) not in seen:
            seen.add(id(part))
            is_record = isinstance(part, msgspec.inspect.StructType | msgspec.inspect.DataclassType)
            if is_record and not _compares_every_field(part.cls):  # type: ignore[attr-defined]
                return False
            parts += (getattr(part, name) for name in part.__struct_fields__ if name != "default")
    return True


def first_change(before: Any, after: Any) -> Change | None:
    """`None` if they are equal, with record classes compared by their fields."""
    parts: Any
    if (names := _field_names(before)) is not None:
        if type(before) is not type(after):
            return Change("", before, after)
        if before != after:  # then attributes that are not fields may be why
            names = [*names, *getattr(before, "__dict__", {}).keys() - names]
        parts, step = ((name, getattr(before, name, None), getattr(after, name, None)) for name in names), ".{}"
    elif isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        parts, step = ((key, item, after[key]) for key, item in before.items()), "[{!r}]"
    elif _are_alike_sequences(before, after):
        parts, step = zip(range(len(before)), before, after, strict=True), "[{}]"
    else:
        return None if before == after else Change("", before, after)
    for name, part_before, part_after in parts:
        if change := first_change(part_before, part_after):
            return change._replace(path=step.format(name) + change.path)
    return None


def _are_alike_sequences(one: Any, other: Any) -> bool:
    kind = list if isinstance(one, list) else tuple
    return isinstance(one, kind) and isinstance(other, kind) and len(one) == len(other)


def _field_names(value: Any) -> list[str] | None:
    if isinstance(value, msgspec.Struct):
        return list(value.__struct_fields__)
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value)]
    if (fields := getattr(type(value), "__attrs_attrs__", None)) is not None:
        return [field.name for field in fields]
    return None


def _compares_every_field(kind: Any) -> bool:
    if issubclass(kind, msgspec.Struct):
        return kind.__struct_config__.eq and kind.__eq__ is msgspec.Struct.__eq__
    code = getattr(vars(kind).get("__eq__"), "__code__", None)
    if not (code and code.co_filename.startswith("<")):  # the method is inherited, or is not a generated one
        return False
    if dataclasses.is_dataclass(kind):
        return all(field.compare for field in dataclasses.fields(kind))
    return all(field.eq and not field.eq_key for field in kind.__attrs_attrs__)
