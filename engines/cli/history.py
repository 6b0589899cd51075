"""`zero-ckpt history`. It imports no torch, and only `--plot` imports matplotlib."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from engines.catalog.history import HistoryEvent
from engines.cli.listing import metrics_text
from engines.cli.output import OK, Output, Styled, counted, moment, size
from engines.cli.places import storage_options
from engines.errors import ConfigError, printable
from engines.runs.history import History, read_history

_METRICS_SHOWN = 4


def run(args: argparse.Namespace, out: Output) -> int:
    history = read_history(args.path, storage_options=storage_options(args), follow_links=args.follow_links)
    if args.plot is not None:
        _plot(history, args.plot)
    kept = set(history.kept)
    if out.as_json:
        events = [
            dataclasses.asdict(event) | {"kept": event.id in kept if event.kind == "save" else None}
            for event in history.events
        ]
        out.document(
            {name: value for name, value in vars(history).items() if name != "kept"} | {"events": events}
        )
        return OK
    out.table(
        ["TIME", "EVENT", "STEP", "STALL", "DURATION", "SIZE", "METRICS", "NOTE"],
        [_row(event, kept) for event in history.events],
        right=["STEP", "STALL", "DURATION", "SIZE"],
    )
    out.line()
    for line in _totals(history):
        out.line(line)
    return OK


def _row(event: HistoryEvent, kept: set[str]) -> list[object]:
    note: object = None
    if event.failure is not None:
        note = Styled(f"failed: {event.failure}", "red")
    elif event.kind == "save" and event.id not in kept:
        note = "not kept"
    return [
        f"{moment(event.time):%Y-%m-%d %H:%M:%S}",
        event.kind,
        event.step,
        _span(event.stall),
        None if event.kind == "end" else _span(event.duration),
        None if event.nbytes is None else size(event.nbytes),
        metrics_text(event.metrics, _METRICS_SHOWN),
        note,
    ]


def _span(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    return (
        f"{seconds:.1f} s"
        if seconds < 600
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def _totals(history: History) -> list[str]:
    saves = [event for event in history.events if event.kind == "save"]
    failed, resumes = sum(bool(e.failure) for e in saves), sum(e.kind == "resume" for e in history.events)
    counts = counted(len(saves), "save") + (f" ({failed} failed)" if failed else "")
    counts += f" and {counted(resumes, 'resume')}"
    if history.lost_share is None:
        return [f"{counts}. No job has left its timings here."]
    lines = [
        f"{counts} in {_span(history.running)} of running.",
        f"Lost {history.lost_share:.1%}: {_span(history.stalled)} in stalls, {_span(history.resuming)} in "
        f"resuming, and {_span(history.redone)} of training that was done again.",
    ]
    if history.perhaps_redone:
        lines.append(
            f"Up to {_span(history.perhaps_redone)} more may have been lost after a last save, "
            f"which would make it {history.lost_share_at_most:.1%}."
        )
    return lines


def _plot(history: History, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("--plot needs matplotlib: pip install 'zero-ckpt[bench]'.") from None

    first = history.events[0].time
    unit, name = (3600, "hours") if history.events[-1].time - first > 7200 else (60, "minutes")
    saves = [event for event in history.events if event.kind == "save" and event.failure is None]
    metrics = [*dict.fromkeys(name for event in saves for name in event.metrics)][:_METRICS_SHOWN]

    def draw(panel: Any, events: list[HistoryEvent], values: list[Any], *form: str, **style: Any) -> None:
        points = [((e.time - first) / unit, v) for e, v in zip(events, values, strict=True) if v is not None]
        if points:
            panel.plot(*zip(*points, strict=True), *form, **style)

    figure = Figure(figsize=(9, 5 + 1.6 * len(metrics)), layout="constrained")
    steps, times, *others = figure.subplots(2 + len(metrics), sharex=True)
    draw(steps, saves, [event.step for event in saves], ".-", label="save")
    for label, form, chosen in (
        ("resume", "g^", [event for event in history.events if event.kind == "resume"]),
        ("failure", "rx", [event for event in history.events if event.failure]),
    ):
        draw(steps, chosen, [event.step for event in chosen], form, label=label)
    draw(times, saves, [event.duration for event in saves], ".", label="duration")
    draw(times, saves, [event.stall for event in saves], ".", label="stall")
    for panel, label in ((steps, "step"), (times, "seconds")):
        panel.set_ylabel(label)
        if panel.lines:
            panel.legend(fontsize=8)
    times.set_ylim(bottom=0)
    for panel, metric in zip(others, metrics, strict=True):
        draw(panel, saves, [event.metrics.get(metric) for event in saves], ".-")
        panel.set_ylabel(printable(metric, 40), parse_math=False)
    figure.supxlabel(f"{name} since {moment(first):%Y-%m-%d %H:%M}", fontsize=10)
    figure.suptitle("\n".join(_totals(history)[:2]), fontsize=9)
    try:
        figure.savefig(path, dpi=130)
    except ValueError as error:
        raise ConfigError(f"--plot cannot write {path}: {error}") from None
