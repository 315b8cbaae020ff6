import fcntl
import os
import shutil

import pytest

from tests.building.projects import compiler, copy_project, python


@pytest.fixture(scope="session")
def built_checkout(tmp_path_factory):
    """A small project after scripts/compile.py. The workers of one run share it."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if os.environ.get("PYTEST_XDIST_TESTRUNUID") else shared
    with open(shared / "built-checkout.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (built := shared / "built-checkout").exists():
            project = copy_project(tmp_path_factory.mktemp("checkout"), whole=False)
            python("scripts/compile.py", cwd=project, CC=compiler(project))
            shutil.rmtree(project / "build")
            project.rename(built)
    return built


@pytest.fixture
def checkout(built_checkout, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(built_checkout, tmp_path / "checkout")
