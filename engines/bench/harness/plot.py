"""A report as bars, one panel for each measure."""

from __future__ import annotations

from engines.bench.harness.report import Report, shown

_COLOURS = {"engine": "#1f6fb2", "peer": "#d98a2b"}
_SCALES = {"ms": 1e3, "MB": 1e-6, "GB/s": 1e-9, "%": 100.0}


def plot(report: Report, path: str) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in report.rows if not row.error]
    columns = [c for c in report.columns if c.key in report.plotted and any(c.key in r.values for r in rows)]
    figure = Figure(figsize=(2 + 3 * max(2, len(columns)), 1.4 + 0.32 * len(rows)), layout="constrained")
    figure.suptitle(report.title, fontsize=10)
    panels = figure.subplots(1, max(1, len(columns)), sharey=True, squeeze=False)[0]
    for panel, column in zip(panels, columns, strict=False):
        scale = _SCALES.get(column.unit, 1.0)
        for place, row in enumerate(rows):
            if (value := row.get(column.key)) is not None:
                samples = row.samples.get(column.key, [value])
                low, high = min(samples) * scale, max(samples) * scale
                panel.barh(place, value * scale, color=_COLOURS.get(row.kind, "#8c8c8c"))
                panel.plot([low, high], [place, place], color="black", linewidth=0.8)
                panel.text(max(high, 0), place, f" {shown(value, column.unit)}", va="center", fontsize=8)
        panel.set_title(f"{' '.join(column.heading.split())}, {column.unit}", fontsize=10)
        panel.margins(x=0.22)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row.name for row in rows])
    panels[0].invert_yaxis()
    figure.supxlabel("Shorter is better. Bars are medians; lines span all rounds.", fontsize=8)
    figure.savefig(path, dpi=130)
