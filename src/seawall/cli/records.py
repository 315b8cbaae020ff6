"""Reads lines as JSON Lines or as text. One input has one format, and a line that does not fit it is an error."""

import re
from typing import NamedTuple

import msgspec

from seawall.cli.options import Format
from seawall.cli.values import NOT_JSON, check_json, from_text
from seawall.errors import Invalid
from seawall.wire.limits import MAX_KEY, MAX_VALUE
from seawall.wire.names import shown
from seawall.wire.quantities import format_size

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A bracket alone proves little: `[INFO] ready` and `[2024-05-01 10:00] ready` are text.
_OPENS_JSON = re.compile(rb'\s*(\{|\[\s*($|[\[{"]|(-?\d[\d.eE+-]*|true|false|null)\s*,))')
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Record(NamedTuple):
    line: int
    key: str
    """Empty if no field was asked for."""
    value: bytes


class Parser:
    def __init__(self, format: Format, name: str = "", field: str | None = None, max_key: int = MAX_KEY) -> None:
        """With `Format.AUTO`, a key's `field` or the file's `name` can say JSON Lines. Else the first line decides."""
        if field is not None and format is Format.TEXT:
            raise Invalid("--key names a field of each line's JSON object, so it cannot go with --format text")
        self._guessed = format is Format.AUTO and field is None
        if format is Format.AUTO and (field is not None or name.lower().endswith(_JSON_SUFFIXES)):
            format = Format.JSON
        self.format = format
        self.lines = self.blank = 0
        self._field, self._max_key = field, max_key

    def parse(self, lines: list[bytes]) -> tuple[list[Record], Invalid | None]:
        """The records before the first bad line, and what is wrong with that line."""
        records: list[Record] = []
        undecided = self.format is Format.AUTO
        for self.lines, line in enumerate(lines, self.lines + 1):  # noqa: B020
            if len(line) <= MAX_VALUE and (not line or line.isspace()):
                self.blank += 1
                continue
            try:
                records.append(self._record(line))
            except Invalid as error:
                if undecided and self.format is Format.TEXT and _is_json_record(line):
                    records.clear()  # they may be a title, or the broken start of a file of JSON
                return records, Invalid(f"line {self.lines} {error}")
        return records, None

    def _record(self, line: bytes) -> Record:
        if len(line) > MAX_VALUE:
            raise Invalid(f"is longer than a value may be, {format_size(MAX_VALUE)}")
        try:
            text = line.decode()
        except UnicodeDecodeError as error:
            raise Invalid(f"is not UTF-8 (byte {error.start}): save or convert the input as UTF-8") from None
        if "\0" in text:
            raise Invalid("has a NUL byte, as UTF-16 and binary files do: the input must be text in UTF-8")
        if self.format is Format.AUTO:
            self.format = Format.JSON if _OPENS_JSON.match(line) or _is_json_record(line) else Format.TEXT
        if self.format is Format.TEXT:
            return Record(self.lines, "", self._text(line, text))
        try:
            if self._field is None:
                check_json(line)
                return Record(self.lines, "", line)
            fields = _decode_fields(line)
        except NOT_JSON as error:
            raise Invalid(self._why_not_json(line, error)) from None
        return Record(self.lines, self._key(fields, self._field), line)

    def _text(self, line: bytes, text: str) -> bytes:
        if self._guessed and _is_json_record(line):
            raise Invalid(
                "is JSON, but the first line is not: mend that one, or pass --format text to take every line as text"
            )
        if len(value := from_text(text)) > MAX_VALUE:
            raise Invalid(f"is longer, as a JSON string, than a value may be, {format_size(MAX_VALUE)}")
        return value

    def _key(self, fields: dict[str, msgspec.Raw], field: str) -> str:
        if field not in fields:
            raise Invalid(f"has no field {shown(field)}: its fields are {shown(', '.join(fields))}")
        raw = bytes(fields[field])
        if raw == b'""' or raw[0] not in b'"-0123456789':
            raise Invalid(f"has {shown(raw)} in {shown(field)}: a key is a number, or a string that is not empty")
        key: str = msgspec.json.decode(raw) if raw.startswith(b'"') else raw.decode()
        if len(raw) > self._max_key and len(key.encode()) > self._max_key:
            raise Invalid(f"has more in {shown(field)} than a key may hold, {self._max_key:,} bytes")
        return key

    def _why_not_json(self, line: bytes, error: Exception) -> str:
        if isinstance(error, RecursionError):
            return "is nested too deeply"
        if isinstance(error, msgspec.ValidationError):
            return f"is not a JSON object, so it has no field {shown(self._field or '')}: {shown(line)}"
        cause = str(error).removeprefix("JSON is malformed: ").replace("Input data was truncated", "it ends too soon")
        advice = ""
        if line.strip() in (b"[", b"{"):
            advice = "; JSON Lines has one whole value on each line, as `jq -c` writes it"
        elif self._guessed:
            advice = "; for lines that need not be JSON, pass --format text"
        return f"is not JSON: {cause}: {shown(line)}{advice}"


def _is_json_record(line: bytes) -> bool:
    """Whether it is an object or an array. A bare number, word or quotation is as likely to be text."""
    if not line.lstrip().startswith((b"{", b"[")):
        return False
    try:
        check_json(line)
    except NOT_JSON:
        return False
    return True
