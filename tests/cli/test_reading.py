"""Lines, formats and keys, without a node."""

import json
import random
import re

import pytest

from seawall import Invalid
from seawall.base.limits import MAX_VALUE_BYTES
from seawall.cli.display.terminal import printable
from seawall.cli.io.records import Parser
from seawall.cli.io.splitters import Splitter
from seawall.cli.io.values import as_json, as_line
from seawall.cli.options import Format

BOM = b"\xef\xbb\xbf"
PIECES = [b"\n", b"\r\n", b"\r", b" ", b"{", b"}", b"[", b"]", b'"', b":", b",", b"\\", b"1", b"-", b"k", b"null"]
PIECES += [b'{"k":1}\n', b'{"k":"\\u00e9"}\n', b"\\ud800", b"\xc3\xa9", b"\xff", b"\0", b"\x1b", b"\xe2\x80\xa8", BOM]


def read(data, format=Format.AUTO, **options):
    parser, splitter = Parser(format, **options), Splitter(MAX_VALUE_BYTES)
    return parser.parse(splitter.feed(data) + splitter.feed(b""))


def noise(rng):
    return b"".join(rng.choices(PIECES, k=rng.randrange(12)))


@pytest.mark.parametrize("lines", [[b'{"a": 1}', b'{"b": "\xc3\xa9"}'], [b"one", b'  "two" \xc3\xa9']])
@pytest.mark.parametrize(
    "form", [b"%b\n%b\n", b"%b\n%b", b"%b\r\n%b\r\n", b"%b\r%b\r", BOM + b"%b\n%b\n", b"\n%b\n \t\n\n%b\n\n"]
)
def test_files_as_people_save_them_read_like_clean_ones(lines, form):
    records, fault = read(form % tuple(lines))
    assert ([as_line(record.value) for record in records], fault) == (lines, None)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        (b'{"a":1}', "", {"a": 1}),
        (b"[1]", "", [1]),
        (b"42", "", "42"),
        (b'"hi"', "", '"hi"'),
        (b"[INFO] ready", "", "[INFO] ready"),
        (b"[2024-05-01 10:00] ready", "", "[2024-05-01 10:00] ready"),
        (b"42", "a.JSONL", 42),
        (b'"hi"', "a.ndjson", "hi"),
    ],
)
def test_the_name_or_the_first_line_chooses_the_format(line, name, value):
    ((record,), _) = read(line, name=name)
    assert json.loads(record.value) == value
    assert as_line(record.value) == line


@pytest.mark.parametrize(
    ("data", "options", "kept", "message"),
    [
        (b'{"a":1}\n\n{"a":\n{"a":3}', {}, 1, "line 3 is not JSON: it ends too soon"),
        (b'{"a":\n{"a":2}', {}, 0, "line 1 is not JSON"),
        (b"[1, 2\n[3, 4]", {}, 0, "line 1 is not JSON"),
        (b'{"a":NaN}', {}, 0, "line 1 is not JSON: it has NaN"),
        (b'{"a":"[NaN]",}', {}, 0, "line 1 is not JSON: trailing comma"),
        (b'// exported\n[\n  {\n"a":1}\n]', {}, 0, "line 2 is JSON, but the first line is not"),
        (b"oops", {"name": "a.jsonl"}, 0, "line 1 is not JSON"),
        (b'a":1}\n{"a":2}', {}, 0, "line 2 is JSON, but the first line is not"),
        (b'[\n  {"a":1}\n]', {}, 0, "one whole value on each line"),
        (b"[" * 100_000, {}, 0, "line 1 is nested too deeply"),
        (b"ok\ncaf\xe9", {}, 1, "line 2 is not UTF-8"),
        (b'{"a":"caf\xe9"}', {}, 0, "line 1 is not UTF-8"),
        ("text".encode("utf-16"), {}, 0, "line 1 is not UTF-8"),
        ("text".encode("utf-16-le"), {}, 0, "line 1 has a NUL byte"),
        (b'{"k":1}\n{"id":2}', {"field": "k"}, 1, "line 2 has no field 'k': its fields are 'id'"),
        (b'{"k":null}', {"field": "k"}, 0, "line 1 has 'null' in 'k'"),
        (b'{"k":""}', {"field": "k"}, 0, "a string that is not empty"),
        (b"[1]", {"field": "k"}, 0, "line 1 is not a JSON object"),
        (b'{"k":"abcd"}', {"field": "k", "max_key": 3}, 0, "than a key may hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_with_its_cause(data, options, kept, message):
    records, fault = read(data, **options)
    assert len(records) == kept
    assert message in str(fault)


def test_format_text_takes_any_mixture():
    records, fault = read(b'{"a":1}\n{oops', Format.TEXT)
    assert ([json.loads(record.value) for record in records], fault) == (['{"a":1}', "{oops"], None)


def test_text_has_no_keys():
    with pytest.raises(Invalid, match="--key"):
        Parser(Format.TEXT, field="k")


def test_a_key_is_a_string_or_a_number_as_written():
    records, _ = read(b'{"k": "\\u00e9"}\n{"k": 1.50 }\n{"k": 123456789012345678901234567890}', field="k")
    assert [record.key for record in records] == ["é", "1.50", "123456789012345678901234567890"]


def test_an_endless_line_is_not_held():
    splitter = Splitter(10)
    assert splitter.feed(BOM + b"x" * 10) == []
    assert splitter.feed(b"x") == [b"x" * 11]


@pytest.mark.parametrize(
    ("value", "line"),
    [(b'{\r\n "a": 1\r\n}\n', b'{ "a": 1}'), (b"two\nlines", b'"two\\nlines"'), (b'"a\\nb"\n', b'"a\\nb"')],
)
def test_a_value_of_several_lines_is_printed_as_one(value, line):
    assert as_line(value) == line


def test_fuzzed_lines_do_not_depend_on_how_the_bytes_arrive():
    rng = random.Random(1)
    for _ in range(5000):
        data, splitter, lines, at = noise(rng), Splitter(1000), [], 0
        while at < len(data):
            lines += splitter.feed(data[at : (at := at + rng.randint(1, 5))])
        expected = data.splitlines()
        assert lines + splitter.feed(b"") == [line.removeprefix(BOM) for line in expected[:1]] + expected[1:], data


def test_fuzzed_input_comes_back_as_it_was_or_is_refused():
    rng, accepted = random.Random(2), 0
    for _ in range(20_000):
        data, format = noise(rng), rng.choice([Format.AUTO, Format.JSON, Format.TEXT])
        field = None if format is Format.TEXT else rng.choice([None, "k"])
        records, fault = read(data, format, field=field)
        lines = data.removeprefix(BOM).splitlines()
        for record in records:
            value = json.loads(record.value)
            assert as_line(record.value) == lines[record.number - 1], data
            assert record.key == (str(value[field]) if field else ""), data
        if fault:
            assert 1 <= int(re.match(r"line (\d+) ", str(fault))[1]) <= len(lines), data
        else:
            assert len(records) == sum(bool(line.strip()) for line in lines), data
            accepted += len(records)
    assert accepted > 1000


def test_fuzzed_values_are_printed_as_one_safe_line():
    rng = random.Random(3)
    for _ in range(10_000):
        value = noise(rng)
        assert not re.search(b"[\r\n]", as_line(value) + as_json(value)), value
        safe = printable(as_json(value).decode())
        assert safe.isprintable() or "\ufeff" in safe, value
        assert json.loads(safe) == json.loads(as_json(value)), value
