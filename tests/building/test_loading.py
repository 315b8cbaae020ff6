"""A process uses all of the binaries or none, and says which."""

import os

import pytest

from seawall.base import build
from tests.building.projects import COMPILED, python, report

pytestmark = pytest.mark.slow


def test_fresh_binaries_are_used(checkout):
    assert report(checkout / "src") == COMPILED


def test_the_variable_turns_them_off(checkout):
    found = report(checkout / "src", SEAWALL_UNCOMPILED="1")
    assert found == ["uncompiled: SEAWALL_UNCOMPILED is set", "py", "py", '"xxx"']


@pytest.mark.parametrize(
    ("name", "old", "new", "answer"),
    [("sample_inner.py", '"x"', '"y"', '"yyy"'), ("sample_size.py", "= 3", "= 4", '"xxxx"')],
    ids=["a compiled module", "a constant that one has inlined"],
)
def test_an_edit_takes_effect_though_the_size_and_time_are_the_same(checkout, name, old, new, answer):
    file = checkout / "src/seawall" / name
    before, text = file.stat(), file.read_text()
    file.write_text(text.replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    why = f"uncompiled: {name} has changed since the package was compiled"
    assert report(checkout / "src") == [why, "py", "py", answer]
    file.write_text(text)
    assert report(checkout / "src") == COMPILED


def test_a_deleted_module_is_gone(checkout):
    (checkout / "src/seawall/sample_outer.py").unlink()
    assert "ModuleNotFoundError" in python("-c", "import seawall.sample_outer", cwd=checkout / "src", status=1)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (build.LIBRARY + build.SUFFIX, lambda file: file.write_bytes(bytes(file.stat().st_size))),
        (build.LIBRARY + build.SUFFIX, lambda file: os.truncate(file, 5000)),
        ("seawall.sample_outer" + build.SUFFIX, os.unlink),
        (build.MANIFEST, lambda file: os.truncate(file, 20)),
    ],
    ids=["a library that will not load", "a short library", "a missing binary", "a short manifest"],
)
def test_a_bad_file_gives_the_source_whole(checkout, name, damage):
    damage(checkout / "src/seawall" / build.FOLDER / name)
    why, *rest = report(checkout / "src")
    assert why.startswith("uncompiled: ") and rest == ["py", "py", '"xxx"']


def test_a_librt_that_does_not_fit_gives_the_source_whole(checkout, tmp_path):
    (tmp_path / "librt").mkdir()
    (tmp_path / "librt/strings.py").write_text("from io import BytesIO as BytesWriter")
    why, *rest = report(checkout / "src", tmp_path)
    assert why.startswith("uncompiled: the binaries cannot be loaded") and rest == ["py", "py", '"xxx"']


def test_another_pythons_binaries_are_ignored(checkout):
    for file in list((checkout / "src/seawall" / build.FOLDER).iterdir()):
        file.rename(file.with_name(file.name.replace(build.SUFFIX, ".cpython-399-other.so")))
    assert report(checkout / "src")[:3] == ["uncompiled: nothing has been compiled for this Python", "py", "py"]


@pytest.mark.parametrize("first", ["sample_inner", "sample_outer"], ids=["by Python", "by a compiled module"])
def test_a_traceback_shows_the_line_of_source_however_the_module_was_imported(checkout, first):
    code = f"""
import logging, seawall.{first}
try:
    seawall.sample_inner.fail()
except KeyError:
    logging.exception(seawall.base.build.DESCRIPTION)
"""
    shown = python("-c", code, cwd=checkout, path=[checkout / "src"])
    assert shown.startswith("ERROR:root:compiled")
    assert 'sample_inner.py", line 15, in fail\n    raise KeyError("on purpose")' in shown
