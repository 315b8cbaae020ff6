"""Chooses between the compiled modules and their source. docs/building.md describes the two builds.

The binaries are kept in `seawall/_compiled`, where Python's own importer never looks, beside a manifest with a hash of
each source file. They are used only while every hash is true, so an edited file is never shadowed by an old binary.
Compiled modules call each other directly and inline other modules' constants, so the hashes cover the whole package,
and either all binaries are used or none.

This module imports nothing from the package, because it runs before the rest is imported.
"""

import json
import linecache
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, source_hash, spec_from_file_location
from typing import TypedDict

SWITCH = "SEAWALL_UNCOMPILED"
"""If this variable is set, an install compiles nothing, and a process ignores the binaries."""

FOLDER = "_compiled"
SUFFIX = EXTENSION_SUFFIXES[0]
"""It names the version of Python and the platform, so that several Pythons can share a checkout."""
MANIFEST = f"manifest{SUFFIX}.json"
WHY_SKIPPED = "why-skipped.txt"
"""An install that compiled nothing leaves its reason in this file."""

GROUP = "_seawall"
LIBRARY = f"{GROUP}__mypyc"
"""The one binary that holds all the code. Each module's own binary only calls into it."""
LIBRT_CHECK = f"{GROUP}_librt_check"
"""A second module in the library. It loads only if the installed `librt` fits all the compiled code."""


class Manifest(TypedDict):
    """What one run of scripts/compile.py made, and from what."""

    sources: dict[str, str]
    """Each source file's hash, by its path in the package."""
    binaries: dict[str, int]
    """Each binary's size in bytes, by its module's name."""
    recipe: str
    """Stands for the tools and their options."""


def hash_of(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return source_hash(file.read()).hex()


class _Finder:
    """An entry of `sys.meta_path` that imports the given modules from their binaries."""

    def __init__(self, binaries: dict[str, str]) -> None:
        self._binaries = binaries

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        binary = self._binaries.get(name)
        return None if binary is None else spec_from_file_location(name, binary)


def _use_binaries(package: str) -> str:
    """Makes later imports use the binaries. Returns why it did not, or the empty string."""
    if os.environ.get(SWITCH):
        return f"{SWITCH} is set"
    folder = f"{package}/{FOLDER}"
    if not os.path.exists(f"{folder}/{MANIFEST}"):
        return _why_absent(folder)
    try:
        with open(f"{folder}/{MANIFEST}", "rb") as file:
            manifest: Manifest = json.load(file)
        if changed := _first_changed(package, manifest["sources"]):
            return f"{changed} has changed since the package was compiled"
        binaries = {name: f"{folder}/{name}{SUFFIX}" for name in manifest["binaries"]}
        for name, size in manifest["binaries"].items():
            if os.path.getsize(binaries[name]) != size:  # loading one that was cut short would kill the process
                return f"{binaries[name]} is damaged"
        _load(LIBRT_CHECK, binaries[LIBRARY])
    except Exception as error:  # the source needs none of this, so nothing here may stop the import
        return f"the binaries cannot be loaded: {error}"
    sys.meta_path.insert(0, _Finder(binaries))
    for name in binaries.keys() - {LIBRARY}:
        _show_source_in_tracebacks(name, os.path.dirname(package))
    return ""


def _why_absent(folder: str) -> str:
    try:
        with open(f"{folder}/{WHY_SKIPPED}", encoding="utf-8") as file:
            return file.read()
    except OSError:
        return "nothing has been compiled for this Python"


def _first_changed(package: str, sources: dict[str, str]) -> str | None:
    for path, expected in sources.items():
        try:
            if hash_of(f"{package}/{path}") != expected:
                return path
        except FileNotFoundError:
            return path
    return None


def _load(name: str, binary: str) -> None:
    spec = spec_from_file_location(name, binary)
    assert spec
    module_from_spec(spec)


def _show_source_in_tracebacks(name: str, root: str) -> None:
    """A compiled frame names its file by a relative path, and its module's loader says that there is no source."""
    path = f"{name.replace('.', '/')}.py"
    loader = SourceFileLoader(name, f"{root}/{path}")
    linecache.lazycache(path, {"__name__": name, "__loader__": loader, "__spec__": ModuleSpec(name, loader)})


WHY_UNCOMPILED = _use_binaries(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
COMPILED = not WHY_UNCOMPILED
DESCRIPTION = "compiled" if COMPILED else f"uncompiled: {WHY_UNCOMPILED}"


def version_line() -> str:
    """Such as `Seawall 0.1.0 (compiled)`."""
    from importlib.metadata import version  # imported late, since it is slow to load

    return f"Seawall {version('seawall')} ({DESCRIPTION})"
