"""Results as Markdown tables, which read well in a terminal too."""

from statistics import median

TIMES = "\N{MULTIPLICATION SIGN}"


def number(value):
    """To three digits, but with no exponent."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{round(value, 4):.3g}"


def table(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    lines = [" | ".join(map(str.ljust, row, widths)) for row in rows]
    return "".join(f"| {line} |\n" for line in lines)


def with_spread(samples):
    if len(samples) < 2:
        return "".join(map(number, samples))
    return f"{number(median(samples))} ({number(min(samples))} to {number(max(samples))})"


def figures(result):
    measures = result["measures"]
    subjects = dict.fromkeys(name for each in measures.values() for name in each["samples"])
    rows = [["", *(f"{name} ({each['unit']})" for name, each in measures.items())]]
    for subject in subjects:
        samples = [each["samples"].get(subject, []) for each in measures.values()]
        rows.append([subject, *map(with_spread, samples)])
    return table(rows)


def targets(result):
    rows = [["Measure", "Of", "Result", "Target", "Verdict"]]
    for target in result["targets"]:
        subject, unit = target["subject"], " " + result["measures"][target["measure"]]["unit"]
        if target["against"]:
            subject, unit = f"{subject} / {target['against']}", TIMES
        side = "at_most" if target["at_least"] is None else "at_least"
        value = "" if target["value"] is None else number(target["value"]) + unit
        bound, verdict = "none", "" if value else "not measured"
        if target[side] is not None:
            bound = f"{side.replace('_', ' ')} {number(target[side])}{unit}"
            verdict = {True: "met", False: "MISSED", None: "not measured"}[target["met"]]
        rows.append([target["measure"], subject, value, bound, verdict])
    return table(rows)


def of_benchmark(result):
    return figures(result) + ("\n" + targets(result) if result["targets"] else "")


def summary(results):
    """A row for each benchmark, since each can be run again alone."""
    rows = [["Benchmark", "Measures", "Targets met", "Date", "Commit"]]
    for name, result in results.items():
        bounded = [t for t in result["targets"] if (t["at_most"], t["at_least"]) != (None, None)]
        verdicts = [target["met"] for target in bounded]
        score = f"{verdicts.count(True)} of {len(verdicts)}"
        if None in verdicts:
            score += f" ({verdicts.count(None)} not measured)"
        rows.append([f"`{name}`", result["title"], score, result["date"], result["commit"]])
    return table(rows)
