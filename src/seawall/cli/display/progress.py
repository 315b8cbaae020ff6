"""A progress bar on standard error, if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    size: int | None, wanted: bool, label: str = "", in_bytes: bool = True
) -> Iterator[Callable[[float, int], None]]:
    """Yields a function to call with the bytes and the lines done so far. `size` is `None` for a pipe.

    Without `in_bytes`, the size and the amount done may be in any unit, and no speed is shown.
    """
    if not (wanted and sys.stderr.isatty()):
        yield lambda done, lines: None
        return

    from rich import progress
    from rich.console import Console

    columns = (
        *([progress.TextColumn(label)] if label else []),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[lines]:,} lines"),
        *([progress.TransferSpeedColumn()] if in_bytes else []),
        progress.TimeRemainingColumn() if size else progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=size, lines=0)
        yield lambda done, lines: bar.update(task, completed=done, lines=lines)
