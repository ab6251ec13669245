"""The folder of results: one JSON file, and the tables and charts that are made from it."""

import datetime
import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from . import tables


def hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = platform.release().partition("-")[0]
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, Linux {kernel}"


def describe(benchmark, run):
    libraries = {name: version(name) for name in ("trio", "httptools", "msgspec")}
    return {
        "title": benchmark.__doc__,
        "date": datetime.date.today().isoformat(),
        "hardware": hardware(),
        "versions": {"Python": platform.python_version(), **libraries, **run.versions},
        **run.results(),
    }


def save(folder, name, result):
    """Replace one benchmark's results as a whole, so that no ratio spans two runs."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.json"
    results = json.loads(path.read_text("utf-8")) if path.exists() else {}
    results[name] = result
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    # Not .md, or Sphinx would make a page of each.
    (folder / f"{name}.inc").write_text(tables.of_benchmark(result), "utf-8")
    (folder / "conditions.inc").write_text(tables.conditions(results), "utf-8")
