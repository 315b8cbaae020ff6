"""Turns lines, or an array's items, into records. An input has one format, and anything else in it is an error."""

import re

import msgspec

from seawall.base.limits import MAX_KEY_BYTES, MAX_VALUE_BYTES
from seawall.base.names import shown
from seawall.base.quantities import format_size
from seawall.cli.io import csv_advice
from seawall.cli.io.layout import CHOICES
from seawall.cli.io.values import NOT_JSON, check_json, from_text
from seawall.cli.options import Format
from seawall.errors import Invalid

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A bracket alone proves little: `[INFO] ready` and `[2024-05-01 10:00] ready` are text.
_OPENS_JSON = re.compile(rb'\s*(\{|\[\s*($|[\[{"]|(-?\d[\d.eE+-]*|true|false|null)\s*,))')
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_NOT_A_NUMBER = re.compile(rb"[\[:,]\s*(NaN|-?Infinity)\s*[,\]}]")  # Python's json module writes these
_QUOTE = ord('"')
_FIRST_BYTES, _SEARCHED_BYTES = 4096, 65_536
_AUTO, _TEXT, _ARRAY = Format.AUTO, Format.TEXT, Format.ARRAY  # an enum's members are slow to look up for each line
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Record(msgspec.Struct, gc=False):
    """One message or map entry from the input."""

    number: int
    """The number of its line, or of its item in an array, counting from 1."""
    key: str
    """Empty if no field was asked for."""
    value: bytes


class Parser:
    """Checks each line or item, and finds its key. A value is never decoded, so no number or field in it can change."""

    def __init__(self, format: Format, name: str = "", field: str | None = None, max_key: int = MAX_KEY_BYTES) -> None:
        """With `Format.AUTO`, a key `field` or the file's `name` may imply JSON Lines.

        If not, the first line decides.
        """
        if field is not None and format is Format.TEXT:
            raise Invalid("--key names a field of each line's JSON object, so it cannot go with --format text")
        self.asked_format, self.keyed = format, field is not None
        self._guessed = format is Format.AUTO and field is None
        if format is Format.AUTO and (field is not None or name.lower().endswith(_JSON_SUFFIXES)):
            format = Format.JSON
        self.format = format
        """Set it to `Format.ARRAY` before the first `parse` if the input proves to be an array."""
        self.count = self.blank = 0
        self._name, self._field, self._max_key = name, field, max_key
        self._first = b""  # the start of the first line or item that is not blank

    @property
    def unit(self) -> str:
        return "item" if self.format is Format.ARRAY else "line"

    def parse(self, pieces: list[bytes], fault_after: str | None = None) -> tuple[list[Record], Invalid | None]:
        """The records before the first bad line or item, and what is wrong with that one.

        `fault_after` is what is wrong with the input after these pieces, if anything.
        """
        records: list[Record] = []
        at_start, in_array = not self._first, self.format is Format.ARRAY
        fault = fault_after and f"it {fault_after}"
        for self.count, piece in enumerate(pieces, self.count + 1):  # noqa: B020
            if not in_array and len(piece) <= MAX_VALUE_BYTES and (not piece or piece.isspace()):
                self.blank += 1
                continue
            self._first = self._first or piece[:_FIRST_BYTES]
            try:
                records.append(self._record(piece))
            except Invalid as error:
                if at_start and self.format is Format.TEXT and self._is_stray_json(piece):
                    records.clear()  # they may be a title, or the broken start of a file of JSON
                fault = f"{self.unit} {self.count} {error}"
                break
        if fault and at_start and in_array and self._guessed:
            records.clear()  # it may be no array at all
            fault += "; it was read as one JSON array, so if it is not, pass --format json or --format text"
        return records, Invalid(fault) if fault else None

    def remark(self) -> str | None:
        """What to tell the user at the end, if `auto` may not have read the input as they meant it."""
        if not self._guessed:
            return None
        if self.format is Format.TEXT and csv_advice.is_named_so(self._name):
            return (
                f"CSV is published as lines of text, header and all; for objects, {csv_advice.conversion(self._first)}"
            )
        if self.format is Format.JSON and self.count - self.blank == 1 and self._first.lstrip().startswith(b"["):
            return f"the only line was a JSON array, and became one message; to choose, pass {CHOICES}"
        return None

    def _record(self, piece: bytes) -> Record:
        if len(piece) > MAX_VALUE_BYTES:
            raise Invalid(f"is longer than a value may be, {format_size(MAX_VALUE_BYTES)}")
        try:
            text = piece.decode()
        except UnicodeDecodeError as error:
            if piece.startswith(_COMPRESSED):
                raise Invalid("starts as gzip, zstd or zip does: give the input uncompressed") from None
            raise Invalid(f"is not UTF-8 (byte {error.start}): save or convert the input as UTF-8") from None
        if "\0" in text:
            raise Invalid("has a NUL byte, as UTF-16 and binary files do: the input must be text in UTF-8")
        if self.format is _AUTO:
            self.format = Format.JSON if _OPENS_JSON.match(piece) or _is_json_record(piece) else Format.TEXT
        if self.format is _TEXT:
            return Record(self.count, "", self._text(piece, text))
        try:
            if self.format is _ARRAY:
                piece = piece.strip()
                piece = msgspec.json.format(piece, indent=-1)  # it drops white space, and copies each token as it is
            if self._field is None:
                check_json(piece)
                return Record(self.count, "", piece)
            fields = _decode_fields(piece)
        except NOT_JSON as error:
            raise Invalid(self._why_not_json(piece, error)) from None
        return Record(self.count, self._key(fields, self._field), piece)

    def _text(self, line: bytes, text: str) -> bytes:
        if self._guessed and self._is_stray_json(line):
            raise Invalid(
                "is JSON, but the first line is not: mend that one, or pass --format text to take every line as text"
            )
        if len(value := from_text(text)) > MAX_VALUE_BYTES:
            raise Invalid(f"is longer, as a JSON string, than a value may be, {format_size(MAX_VALUE_BYTES)}")
        return value

    def _is_stray_json(self, line: bytes) -> bool:
        """Whether a line of text is a JSON record, or opens pretty-printed JSON under a one-line title or comment."""
        return _is_json_record(line) or (self.count - self.blank == 2 and line.strip() in (b"[", b"{"))

    def _key(self, fields: dict[str, msgspec.Raw], field: str) -> str:
        if field not in fields:
            raise Invalid(f"has no field {shown(field)}: its fields are {shown(', '.join(fields))}")
        raw = bytes(fields[field])
        if raw == b'""' or raw[0] not in b'"-0123456789':
            raise Invalid(f"has {shown(raw)} in {shown(field)}: a key is a number, or a string that is not empty")
        key: str = msgspec.json.decode(raw) if raw[0] == _QUOTE else raw.decode()
        if len(raw) > self._max_key and len(key.encode()) > self._max_key:
            raise Invalid(f"has more in {shown(field)} than a key may hold, {self._max_key:,} bytes")
        return key

    def _why_not_json(self, piece: bytes, error: Exception) -> str:
        in_array = self.format is Format.ARRAY
        if isinstance(error, RecursionError):
            return "is nested too deeply"
        if in_array and not piece:
            return "is empty: the array has a comma too many"
        is_first_line = not in_array and self.count - self.blank == 1
        if is_first_line and (csv_advice.is_named_so(self._name) or csv_advice.looks_like_header(piece)):
            return f"is not JSON, and looks like CSV: {shown(piece)}; {csv_advice.conversion(piece)}"
        if isinstance(error, msgspec.ValidationError):
            return f"is not a JSON object, so it has no field {shown(self._field or '')}: {shown(piece)}"
        if word := _NOT_A_NUMBER.search(_STRING.sub(b"", piece[:_SEARCHED_BYTES])):
            return f"is not JSON: it has {word[1].decode()}, which JSON lacks: write null or a string; {shown(piece)}"
        cause = str(error).removeprefix("JSON is malformed: ").replace("Input data was truncated", "it ends too soon")
        return f"is not JSON: {cause}: {shown(piece)}{'' if in_array else self._advice(piece, is_first_line)}"

    def _advice(self, line: bytes, is_first: bool) -> str:
        rule = "; JSON Lines has one whole value on each line"
        if line.strip() == b"{":
            return f"{rule}, as `jq -c .` writes it; if a field holds the records, `jq -c '.FIELD[]'` takes them out"
        if line.strip() == b"[":
            return f"{rule}; for an array, {'remove what comes before it' if not is_first else 'pass --format array'}"
        if self._guessed:
            return "; for lines that need not be JSON, pass --format text"
        return "; the input must be JSON Lines, or one JSON array" if is_first else ""


def _is_json_record(line: bytes) -> bool:
    """Whether it is an object or an array. A bare number, word or quotation is as likely to be text."""
    if not line.lstrip().startswith((b"{", b"[")):
        return False
    try:
        check_json(line)
    except NOT_JSON:
        return False
    return True
