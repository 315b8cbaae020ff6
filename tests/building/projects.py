"""Copies of this project in which only two small modules are marked, so that a real build takes seconds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from seawall.base import build
from tests.support.processes import environment

ROOT = Path(__file__).parents[2]
MARK = "\n# mypyc: compile\n"

SAMPLES = {
    "sample_size.py": '"""Compiled code inlines this."""\nfrom typing import Final\nSIZE: Final = 3\n',
    "sample_inner.py": f'''"""It needs librt, and a dependency's annotations."""{MARK}
import msgspec
from librt.strings import BytesWriter

from seawall.sample_size import SIZE

def text() -> bytes:
    writer = BytesWriter()
    writer.write(msgspec.json.encode("x" * SIZE))
    return writer.getvalue()

def fail() -> None:
    raise KeyError("on purpose")
''',
    "sample_outer.py": f'''"""It calls the other directly."""{MARK}
from seawall.sample_inner import text

def answer() -> str:
    return text().decode()
''',
}


def copy_project(folder: Path, whole: bool = True) -> Path:
    """Unless it is `whole`, the package has nothing but the loader and the samples."""
    package = folder / "src/seawall"
    litter = shutil.ignore_patterns("__pycache__", build.FOLDER, ".*")
    shutil.copytree(ROOT / "scripts", folder / "scripts", ignore=litter)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    if whole:
        shutil.copytree(ROOT / "src/seawall", package, ignore=litter)
        for file in package.rglob("*.py"):
            file.write_text(file.read_text().replace(MARK, "\n"))
    else:
        (package / "base").mkdir(parents=True)
        (package / "base/__init__.py").touch()
        (package / "__init__.py").write_text("import seawall.base.build\n")
        shutil.copy(build.__file__, package / "base")
    for name, text in SAMPLES.items():
        (package / name).write_text(text)
    return folder


def compiler(folder: Path, script: str = 'exec cc "$@" -O0') -> str:
    """A value for CC. By default it is the real compiler, at its quickest."""
    path = folder / "compiler"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def variables(**extra) -> dict[str, str]:
    """Whichever build runs the tests, a copy starts with no choice made."""
    return {name: value for name, value in environment().items() if name != build.SWITCH} | extra


def python(*arguments, cwd: Path, path=(), status=0, **extra) -> str:
    """Runs Python with the folders of `path` ahead of the real package, and returns all that it printed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=variables(PYTHONPATH=os.pathsep.join(map(str, path)), **extra),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout.strip()


def report(*path: Path, **extra) -> list[str]:
    """The build's description, each sample's kind of file, and their answer."""
    code = """
from seawall import sample_inner, sample_outer
from seawall.base import build
print(build.DESCRIPTION, *(m.__file__.rpartition(".")[2] for m in (sample_inner, sample_outer)), sep="\\n")
print(sample_outer.answer())
"""
    return python("-c", code, cwd=path[0], path=path, **extra).splitlines()


COMPILED = ["compiled", "so", "so", '"xxx"']
