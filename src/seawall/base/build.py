"""Chooses between the compiled modules and their source.

mypyc compiles every module that has the line `# mypyc: compile`. The binaries are kept in `seawall/_compiled`, where
Python's own importer never looks, beside a digest of the source that they were made from. They are used only while that
digest is true, so an edited file is never shadowed by an old binary. Compiled modules call each other directly and
inline other modules' constants, so one digest covers the whole package, and either all binaries are used or none.

This module imports nothing from the package, because it runs before the rest is imported.
"""

import hashlib
import json
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
SWITCH = "SEAWALL_UNCOMPILED"
FOLDER = "_compiled"
MANIFEST = f"manifest{EXTENSION_SUFFIXES[0]}.json"
"""Lists the digest and the binaries for this version of Python."""
LIBRARY = "_seawall"
"""The name of mypyc's compilation group. Its one library holds all the code, and each module has a small stub."""


def source_digest(package: Path) -> str:
    digest = hashlib.sha256()
    for folder, subfolders, files in os.walk(package):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("_"))
        for name in sorted(name for name in files if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(b"%b\0%b\0" % (os.fsencode(name), file.read()))
    return digest.hexdigest()


class _Finder:
    """An entry of `sys.meta_path` that imports the given modules from their binaries."""

    def __init__(self, binaries: dict[str, Path]) -> None:
        self._binaries = binaries

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        binary = self._binaries.get(name)
        return None if binary is None else spec_from_file_location(name, binary)


def _use_binaries() -> str:
    """Makes later imports use the binaries. Returns why it did not, or the empty string."""
    if os.environ.get(SWITCH):
        return "SEAWALL_UNCOMPILED is set"
    try:
        manifest = json.loads((PACKAGE / FOLDER / MANIFEST).read_bytes())
    except FileNotFoundError:
        return "no compiled modules were installed"
    if manifest["source"] != source_digest(PACKAGE):
        return "the source has changed since it was compiled"
    sys.meta_path.insert(0, _Finder({name: PACKAGE / FOLDER / file for name, file in manifest["binaries"].items()}))
    return ""


WHY_UNCOMPILED = _use_binaries()
COMPILED = not WHY_UNCOMPILED
DESCRIPTION = "compiled" if COMPILED else f"uncompiled: {WHY_UNCOMPILED}"
