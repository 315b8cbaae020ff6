import pytest

from seawall import Invalid
from seawall.base.quantities import exact_duration, exact_size, parse_duration, parse_size


def test_durations_and_sizes_are_read_as_people_type_them():
    assert [parse_duration(text) for text in ("90", "500ms", " 1.5 s", "10M", "2h", "7d")] == [
        90,
        0.5,
        1.5,
        600,
        7200,
        604800,
    ]
    assert [parse_size(text) for text in ("12", "1k", "64MB", "1.5 GiB")] == [12, 1024, 64 << 20, 3 << 29]


@pytest.mark.parametrize("text", ["", "-1", "1,5", "ten", "1e3", "5 years", "nan", "9" * 400])
def test_anything_else_is_refused_by_name(text):
    for parse in (parse_duration, parse_size):
        with pytest.raises(Invalid, match="write it like"):
            parse(text)


def test_exact_forms_use_the_largest_whole_unit_and_are_read_back():
    durations, sizes = ["7d", "25h", "90m", "61s", "0.5s"], ["2TB", "1536MB", "1KB", "1025B"]
    assert [exact_duration(parse_duration(text)) for text in durations] == durations
    assert [exact_size(parse_size(text)) for text in sizes] == sizes
