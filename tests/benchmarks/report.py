"""Keeping results, with the conditions of their run, in one JSON file."""

import datetime
import json
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from .processes import ROOT


def hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = platform.release().partition("-")[0]
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, Linux {kernel}"


def commit():
    """The commit that is measured, marked if the package or the benchmarks differ from it."""

    def git(*words):
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True).stdout

    try:
        name = git("rev-parse", "--short", "HEAD").strip()
    except FileNotFoundError:
        return "unknown"
    changed = git("status", "--porcelain", "--", "trio_longpoll", "tests/benchmarks")
    return (name or "unknown") + (" with changes" if changed else "")


def describe(benchmark, run):
    libraries = {name: version(name) for name in ("trio", "httptools", "msgspec")}
    return {
        "title": benchmark.__doc__,
        "date": datetime.date.today().isoformat(),
        "commit": commit(),
        "hardware": hardware(),
        "versions": {"Python": platform.python_version(), **libraries, **run.versions},
        **run.results(),
    }


def save(path, name, result):
    """Replace one benchmark's results as a whole, so that no ratio spans two runs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text("utf-8")) if path.exists() else {}
    results[name] = result
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    return results
