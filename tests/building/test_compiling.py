"""scripts/compile.py, which `make test` runs, works only when it must, and never hides a failure."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from seawall.base import build
from tests.building.projects import COMPILED, MARK, ROOT, compiler, python, report

pytestmark = pytest.mark.slow


def compile_in(checkout, status=0, **variables):
    return python("scripts/compile.py", cwd=checkout, status=status, **variables)


def test_an_editors_files_neither_stop_a_build_nor_make_it_stale(checkout):
    package = checkout / "src/seawall"
    (package / ".#sample_inner.py").symlink_to("user@host.1234")
    (package / "nowhere.py").symlink_to("gone.py")
    shutil.copy(package / "sample_inner.py", package / "sample_inner (copy).py")
    assert compile_in(checkout, CC="false") == ""
    assert report(checkout / "src") == COMPILED


def test_a_type_error_in_a_newly_marked_module_fails_it(checkout):
    (checkout / "src/seawall/wrong.py").write_text(f"{MARK}number: int = 'text'\n")
    shown = compile_in(checkout, status=1)
    assert "wrong.py:3: error" in shown and "mypyc refused the source" in shown


def test_an_error_in_c_fails_it_and_leaves_the_old_binaries_unused(checkout):
    (checkout / "src/seawall/sample_size.py").write_text("SIZE = 1\n")
    shown = compile_in(checkout, status=1, CC=compiler(checkout, 'exec cc "$@" -O0 -DPyObject=1'))
    assert shown.endswith("the C compiler failed")
    assert report(checkout / "src")[1:] == ["py", "py", '"x"']


def test_two_builds_at_once_compile_once_despite_warnings_and_keep_another_pythons_binaries(checkout):
    (checkout / "src/seawall/sample_size.py").write_text("SIZE = 1\n")
    (other := checkout / "src/seawall" / build.FOLDER / f"{build.LIBRARY}.cpython-399-other.so").touch()
    warning = compiler(checkout, 'exec cc "$@" -O0 -DTWICE=1 -DTWICE=2')
    with ThreadPoolExecutor(2) as pool:
        silent, busy = sorted(pool.map(lambda _: compile_in(checkout, CC=warning), range(2)))
    assert silent == "" and "warning" in busy
    assert report(checkout / "src") == ["compiled", "so", "so", '"x"']
    assert other.exists()


def test_make_finds_the_compiler_in_a_fresh_clone(tmp_path):
    """A fresh clone has no .tools until some other program has been installed."""
    (tmp_path / "scripts").mkdir()
    (tmp_path / ".venv").symlink_to(sys.prefix)
    script = shutil.copy(ROOT / "scripts/install-program", tmp_path / "scripts")
    done = subprocess.run([script, "compiler"], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
