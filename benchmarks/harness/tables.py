"""The results of a run as tables, for a terminal or as Markdown."""

from .targets import (
    TARGETS,
    bfloat16_ratio,
    by_group,
    figure_verdict,
    ratio,
    release_ratio,
    share_of_limit,
    verdicts,
)

# Groups that list only so many of their worst cases.
SHORTENED = {"sweep": 10, "awkward kinds": 5, "ops on a million elements": 12}
# Groups that list every case under their floor, and at least so many of the worst.
SHORTFALLS = {"public calls, plain": 5, "public calls, traced": 5}
PEER_NAMES = {
    "numpy": "NumPy",
    "torch": "PyTorch",
    "compile": "torch.compile",
    "torch-bf16": "PyTorch bf16",
    "traced": "hotgrad, traced",
    "compile-bf16": "torch.compile bf16",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
}


def format_time(seconds):
    scale, unit = next(
        (pair for pair in [(1, "s"), (1e-3, "ms"), (1e-6, "µs")] if seconds >= 0.9995 * pair[0]),
        (1e-9, "ns"),
    )
    return f"{seconds / scale:.3g} {unit}"


def _cell(value, formatter):
    return "-" if value is None else formatter(value)


def _race_table(rows, limits):
    """A column is left out if no row has a value for it."""
    as_ratio = "{:.2f}x".format

    def times_in(field):
        names = dict.fromkeys(name for row in rows for name in row[field])
        return [
            (PEER_NAMES.get(name, name), [row[field].get(name) for row in rows], format_time)
            for name in names
        ]

    columns = [
        ("Case", [row["case"] for row in rows], str),
        ("hotgrad", [row["ours"] for row in rows], format_time),
        *times_in("peers"),
        ("Ratio", list(map(ratio, rows)), as_ratio),
        ("Of limit", [share_of_limit(row, limits) for row in rows], "{:.0%}".format),
        ("Release", [row["release"] for row in rows], format_time),
        ("Over release", list(map(release_ratio, rows)), as_ratio),
        *times_in("bfloat16"),
        ("Over bfloat16", list(map(bfloat16_ratio, rows)), as_ratio),
    ]
    cells = [
        [title, *(_cell(value, formatter) for value in values)]
        for title, values, formatter in columns
        if any(values)
    ]
    return list(zip(*cells, strict=True))


def _tables(results, every_row):
    """Yields a title, the rows of cells, and how many leading columns hold text."""
    limits, groups = results["limits"], by_group(results["races"])
    for title, rows in groups.items():
        count = SHORTENED.get(title, len(rows))
        if title in SHORTFALLS and all(map(ratio, rows)):
            count = max(SHORTFALLS[title], sum(ratio(row) < TARGETS[title].floor for row in rows))
        if len(rows) > count and not every_row and all(map(ratio, rows)):
            title, rows = f"{title}, the worst {count}", sorted(rows, key=ratio)[:count]
        yield title, _race_table(rows, limits), 1
    for title, figures in by_group(results["figures"]).items():
        rows = [[f["name"], f"{f['value']:.4g} {f['unit']}", *figure_verdict(f)] for f in figures]
        yield title, [["Case", "Value", "Target", "Verdict"], *rows], 1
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
    narrow = limits.get("bfloat16_flops")
    in_bfloat16 = f" and {narrow / 1e9:.0f} in bfloat16" if narrow else ""
    lines = [
        f"{results['processor']}, {results['cores']} cores: {limits['flops'] / 1e9:.0f} GFLOP/s "
        f"in float32{in_bfloat16}, {limits['bandwidth'] / 1e9:.0f} GB/s of memory traffic",
        f"Every library runs on {results['allocator']}",
        *(f"{name}: {description}" for name, description in results["libraries"].items()),
        "A ratio is the fastest peer's time over ours"
        + (" (from a quick run, so noisy)" if results["quick"] else ""),
    ]
    return "\n".join(f"- {line}" for line in lines)


def render(results, markdown=False, every_row=False):
    layout = _as_markdown if markdown else _as_text
    return "\n\n".join([_preamble(results), *(layout(*t) for t in _tables(results, every_row))])
