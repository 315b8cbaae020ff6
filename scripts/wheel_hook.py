"""Puts the compiled modules in a wheel. If they cannot be made, the wheel is pure Python, and holds the reason."""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent.parent
build = SimpleNamespace(**runpy.run_path(str(ROOT / "src/seawall/base/build.py")))


class CompilingHook(BuildHookInterface):
    """Runs scripts/compile.py outside the source tree, which may be read-only or hold binaries of its own."""

    _is_turned_off = bool(os.environ.get(build.SWITCH))

    def dependencies(self):
        """mypyc reads the annotations of the packages that Seawall imports, so the build needs those too."""
        project = self.metadata.core
        return [] if self._is_turned_off else [*project.optional_dependencies["compile"], *project.dependencies]

    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory(prefix="seawall-build-")
        if version == "editable":
            return  # the first edit would make its binaries stale
        folder = Path(self._scratch.name, "binaries")
        if reason := self._compile(folder):
            self.app.display_warning(f"Seawall will run uncompiled, and slower: {reason}. See docs/building.md.")
            folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
            (folder / build.WHY_SKIPPED).write_text(f"when it was installed, {reason}", encoding="utf-8")
        else:
            build_data |= {"pure_python": False, "infer_tag": True}
        build_data["force_include"][str(folder)] = f"seawall/{build.FOLDER}"

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()

    def _compile(self, folder):
        """Returns why it failed, or the empty string."""
        if self._is_turned_off:
            return f"{build.SWITCH} was set"
        command = [sys.executable, ROOT / "scripts/compile.py", "--into", folder, "--work", folder.with_name("work")]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
        sys.stderr.write(done.stderr)
        if done.returncode < 0:
            return f"compiling was ended by signal {-done.returncode}"
        return (done.stderr.strip() or "compiling failed").splitlines()[-1] if done.returncode else ""
