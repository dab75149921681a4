"""The results of a run as tables, for a terminal or as Markdown."""

from .targets import by_group, figure_verdict, ratio, share_of_limit, verdicts

# Groups that list only so many of their worst cases.
SHORTENED = {"sweep": 10, "awkward kinds": 5, "ops on a million elements": 12}
PEER_NAMES = {"numpy": "NumPy", "torch": "PyTorch", "compile": "torch.compile", "jax": "JAX"}


def format_time(seconds):
    scale, unit = next(
        (pair for pair in [(1, "s"), (1e-3, "ms"), (1e-6, "µs")] if seconds >= 0.9995 * pair[0]),
        (1e-9, "ns"),
    )
    return f"{seconds / scale:.3g} {unit}"


def _cell(value, formatter):
    return "-" if value is None else formatter(value)


def _race_table(rows, limits):
    peers = list(dict.fromkeys(peer for row in rows for peer in row["peers"]))
    table = [["Case", "hotgrad", *(PEER_NAMES.get(p, p) for p in peers), "Ratio", "Of limit"]]
    for row in rows:
        times = [row["ours"], *map(row["peers"].get, peers)]
        table.append(
            [
                row["case"],
                *(_cell(time, format_time) for time in times),
                _cell(ratio(row), "{:.2f}x".format),
                _cell(share_of_limit(row, limits), "{:.0%}".format),
            ]
        )
    return table


def _tables(results, every_row):
    """Yields a title, the rows of cells, and how many leading columns hold text."""
    limits, groups = results["limits"], by_group(results["races"])
    for title, rows in groups.items():
        count = SHORTENED.get(title, len(rows))
        if len(rows) > count and not every_row and all(map(ratio, rows)):
            title, rows = f"{title}, the worst {count}", sorted(rows, key=ratio)[:count]
        yield title, _race_table(rows, limits), 1
    for title, figures in by_group(results["figures"]).items():
        rows = [[f["name"], f"{f['value']:.4g} {f['unit']}", *figure_verdict(f)] for f in figures]
        yield title, [["Case", "Measured", "At most", "Verdict"], *rows], 1
    summary = [
        [group, *verdict]
        for group, rows in groups.items()
        for verdict in verdicts(group, rows, limits)
    ]
    if summary:
        yield "summary", [["Group", "Measure", "Measured", "Target", "Verdict"], *summary], 2


def _as_text(title, table, text_columns):
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    ]
    return "\n".join([f"--- {title}", *lines])


def _as_markdown(title, table, text_columns):
    header, *rows = table
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([f"### {title}", "", *lines])


def _preamble(results):
    limits = results["limits"]
    lines = [
        f"{results['processor']}, {results['cores']} cores: {limits['flops'] / 1e9:.0f} GFLOP/s "
        f"in float32, {limits['bandwidth'] / 1e9:.0f} GB/s of memory traffic",
        *(f"{name}: {description}" for name, description in results["libraries"].items()),
        "A ratio is the fastest peer's time over ours"
        + (" (from a quick run, so noisy)" if results["quick"] else ""),
    ]
    return "\n".join(f"- {line}" for line in lines)


def render(results, markdown=False, every_row=False):
    layout = _as_markdown if markdown else _as_text
    return "\n\n".join([_preamble(results), *(layout(*t) for t in _tables(results, every_row))])
