import pytest

from seawall.base import urls
from seawall.errors import Invalid


@pytest.mark.parametrize("raw_login", [False, True])
def test_a_url_is_split_into_its_parts(raw_login):
    assert urls.split(" s://u:p@ss@a:1,[::1]/3?ca=x%20y&b= ", raw_login) == (
        ("s", "u:p@ss", ["a:1", "[::1]"], "3", {"ca": "x y", "b": ""})
    )
    assert urls.split("s://a", raw_login) == urls.split("s://@a", raw_login) == ("s", "", ["a"], "", {})


def test_either_the_login_or_the_options_may_hold_the_others_separator():
    assert urls.split("s://:p?w@a", raw_login=True) == ("s", ":p?w", ["a"], "", {})
    assert urls.split("s://a?ca=me@home") == ("s", "", ["a"], "", {"ca": "me@home"})


@pytest.mark.parametrize("text", ["a:1", "10.0.0.1:7", "[::1]:65535"])
def test_joining_reverses_parsing(text):
    assert urls.join(*urls.host_and_port(text, 7, "bad")) == text


@pytest.mark.parametrize("text", ["", ":1", "a:b", "a:65536", "[::1", "a..b"])
def test_a_bad_host_or_port_raises_the_callers_complaint(text):
    with pytest.raises(Invalid, match=r"^bad$"):
        urls.host_and_port(text, 7, "bad")
