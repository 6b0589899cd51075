"""All that the command prints. Any text may come from a stranger's checkpoint, so none is taken as markup."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from engines.errors import printable

if TYPE_CHECKING:
    from rich.console import Console

OK, FOUND, FAILED = 0, 1, 2
_LONGEST = 4000
_WIDEST_COLUMN = 100


class Styled(NamedTuple):
    text: str
    style: str


def plain(text: object) -> str:
    """One line without control characters, that the terminal's encoding can hold."""
    shown = str(text)
    if not shown.isprintable() or len(shown) > _LONGEST:
        shown = printable(shown, _LONGEST)
    encoding = sys.stdout.encoding or "utf-8"
    return shown if shown.isascii() else shown.encode(encoding, "backslashreplace").decode(encoding)


def size(count: int) -> str:
    amount = float(count)
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if amount < 999.95 or unit == "PB":
            break
        amount /= 1000
    return f"{count} B" if unit == "B" else f"{amount:.1f} {unit}"


def rate(bytes_per_second: float) -> str:
    return f"{size(round(bytes_per_second))}/s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds).astimezone()


class Output:
    """Results go to stdout, as text or as one JSON document. Warnings, errors and progress go to stderr."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json

    @functools.cached_property
    def _console(self) -> Console:
        from rich.console import Console

        return Console(soft_wrap=True)

    def document(self, value: Any) -> None:
        # Python reads and writes NaN, which is not JSON, and a stranger's notes may hold one.
        print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))

    def line(self, text: str = "") -> None:
        print(plain(text))

    def table(
        self, headers: Sequence[str] | None, rows: Sequence[Sequence[object]], *, right: Collection[str] = ()
    ) -> None:
        """One line a row, never cut or folded, so that it can be searched. `right` names numeric columns."""
        # rich's own Table takes seconds for a model's thousands of rows.
        from rich.cells import cell_len
        from rich.text import Text

        lines = [[Styled(header, "bold") for header in headers]] if headers else []
        lines += [[_cell(cell) for cell in row] for row in rows]
        widths = [
            min(_WIDEST_COLUMN, max(cell_len(cell.text) for cell in column))
            for column in zip(*lines, strict=True)
        ]
        text = Text()
        for cells in lines:
            owed = 0
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True)):
                gap = max(0, width - cell_len(cell.text))
                if headers and headers[index] in right:
                    owed, gap = owed + gap, 0
                if cell.text:
                    text.append(" " * owed).append(cell.text, cell.style)
                    owed = 0
                owed += gap + 2
            text.append("\n")
        if sys.stdout.isatty():
            self._console.print(text, end="")
        else:
            print(text.plain, end="")

    def warn(self, message: str) -> None:
        _complain("warning", message)

    def error(self, error: Exception) -> None:
        _complain("error", str(error))
        if self.as_json:
            self.document({"error": {"type": type(error).__name__, "message": str(error)}})

    @contextlib.contextmanager
    def progress(self, label: str) -> Iterator[Callable[[int, int], None]]:
        """A bar on a terminal, and nothing elsewhere. Call the result with the bytes done and in all."""
        if not sys.stderr.isatty():
            yield lambda done, total: None
            return
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(plain(label), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)


def _cell(cell: object) -> Styled:
    if isinstance(cell, Styled):
        return Styled(plain(cell.text), cell.style)
    return Styled("" if cell is None else plain(cell), "")


def _complain(kind: str, message: str) -> None:
    # Later lines are indented, so that no name can pass for a message of ours.
    print(f"zero-ckpt: {kind}: " + "\n  ".join(map(plain, message.split("\n"))), file=sys.stderr)
