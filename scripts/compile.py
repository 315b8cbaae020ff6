"""Compiles the modules that have the line `# mypyc: compile` into src/seawall/_compiled. See `seawall.base.build`."""

import argparse
import json
import os
import runpy
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mypyc.build import mypycify
from setuptools import Distribution
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "src" / "seawall"
MARK = b"\n# mypyc: compile\n"


class ParallelBuild(build_ext):
    """Compiles the C files of one extension side by side. setuptools does that only for separate extensions."""

    def build_extensions(self):
        compile_serially = self.compiler.compile

        def compile_each(sources, **options):
            largest_first = sorted(sources, key=os.path.getsize, reverse=True)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return [
                    files[0] for files in pool.map(lambda source: compile_serially([source], **options), largest_first)
                ]

        self.compiler.compile = compile_each
        super().build_extensions()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="compile only the marked modules whose paths start so, such as feeds/")
    parser.add_argument("--optimize", default="2", help="the C compiler's level. 0 builds three times as fast")
    arguments = parser.parse_args()
    build = runpy.run_path(str(PACKAGE / "base" / "build.py"))
    digest = build["source_digest"](PACKAGE)
    os.chdir(ROOT)
    marked = [path for path in sorted(PACKAGE.rglob("*.py")) if MARK in path.read_bytes()]
    chosen = [path for path in marked if str(path.relative_to(PACKAGE)).startswith(tuple(arguments.only or [""]))]
    extensions = mypycify(
        [str(path.relative_to(ROOT)) for path in chosen],
        opt_level=arguments.optimize,
        debug_level="0",
        multi_file=True,
        group_name=build["LIBRARY"],
    )
    command = ParallelBuild(Distribution({"ext_modules": extensions}))
    command.build_lib, command.build_temp, command.parallel, command.force = "build/lib", "build/temp", True, True
    command.ensure_finalized()
    command.run()

    folder, suffix = PACKAGE / build["FOLDER"], sysconfig.get_config_var("EXT_SUFFIX")
    folder.mkdir(exist_ok=True)
    for old in (folder / build["MANIFEST"], *folder.glob(f"*{suffix}")):
        old.unlink(missing_ok=True)  # a running process keeps the old file
    binaries = {extension.name: extension.name + suffix for extension in extensions}
    for name, file in binaries.items():
        shutil.copy(command.get_ext_fullpath(name), folder / file)
    (folder / build["MANIFEST"]).write_text(json.dumps({"source": digest, "binaries": binaries}, indent=1))


if __name__ == "__main__":
    main()
