"""Recognises CSV that was given where JSON is needed, and says how to convert it."""

import re

_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = {b",": ",", b";": ";", b"\t": r"\t", b"|": "|"}
_QUOTED = re.compile(rb'"[^"]*"')


def is_named_so(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def looks_like_header(line: bytes) -> bool:
    return not line.lstrip().startswith((b"{", b"[")) and any(mark in _QUOTED.sub(b"", line) for mark in _DELIMITERS)


def conversion(header: bytes) -> str:
    """Advice with a command that converts the CSV. It needs only Python, and keeps cells as text, so `007` stays."""
    delimiter = _DELIMITERS[max(_DELIMITERS, key=_QUOTED.sub(b"", header).count)]
    rows = f'csv.DictReader(open(0, encoding="utf-8-sig", newline=""), delimiter="{delimiter}")'
    return (
        "convert it to JSON Lines, with its first line as the fields' names: "
        f"`python3 -c 'import csv, json; [print(json.dumps(row)) for row in {rows}]' < IN.csv > OUT.jsonl`"
    )
