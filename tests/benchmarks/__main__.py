"""Run the benchmarks. docs/performance.md has their methods."""

import argparse
import os
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from . import (
    discovery,
    faces,
    fan_out,
    gateway,
    in_process,
    large_work,
    ordinary,
    overload,
    page,
    peers,
    report,
    reporting,
    routing,
    scale,
    simulated,
    storage,
    tables,
)
from .processes import ROOT
from .run import Run

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        in_process.delivery,
        in_process.batching,
        in_process.independence,
        fan_out.fanout,
        fan_out.latency,
        scale.connections,
        scale.idle,
        scale.keys,
        large_work.stalls,
        large_work.herd,
        storage.durable,
        storage.startup,
        routing.choosing,
        routing.calls,
        faces.faces,
        routing.replicas,
        routing.tail,
        ordinary.impatience,
        ordinary.spike,
        ordinary.neighbours,
        overload.overload,
        overload.hung,
        gateway.proxying,
        gateway.ingress,
        gateway.tokens,
        gateway.caching,
        gateway.gateways,
        gateway.engines,
        reporting.reports,
        discovery.pods,
        simulated.policies,
        simulated.leaving,
        simulated.shedding,
        simulated.sharing,
        simulated.stopping,
        simulated.priority,
        simulated.hedging,
        simulated.silence,
    )
}


def parse(words):
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:14}{each.__doc__}" for name, each in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="benchmarks from the list below; default: all")
    add("--tiny", action="store_true", help="only show that they work")
    add("--no-peers", action="store_true", help="run only us and the bare floors")
    add("--without", action="append", default=[], choices=peers.NAMES, help="leave a peer out")
    add("--repeat", type=int, metavar="N", help="default: 1 to 5, by benchmark")
    place = parser.add_mutually_exclusive_group().add_argument
    place("--out", type=Path, metavar="FILE", help="default: build/benchmarks.json")
    place("--publish", action="store_true", help="write the results into docs/performance.md")
    add(
        "--ray-python",
        default=os.environ.get("RAY_PYTHON", sys.executable),
        metavar="PATH",
        help="an interpreter that has ray[serve]; default: $RAY_PYTHON, or this one",
    )
    options = parser.parse_args(words)
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is named {unknown[0]!r}; there are {', '.join(BENCHMARKS)}")
    if options.repeat is not None and options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if options.publish:
        options.out = page.PATH.with_suffix(".json")
    options.out = options.out or ROOT / "build" / f"benchmarks{'-tiny' * options.tiny}.json"
    if options.tiny and options.out.resolve().is_relative_to(ROOT / "docs"):
        parser.error("figures from --tiny mean nothing, so they do not go into the docs")
    return options


def find_peers(options):
    found = {}
    for name in peers.NAMES:
        if options.no_peers or name in options.without:
            continue
        if program := peers.find(name, options.ray_python):
            found[name] = program
        else:
            print(f"{name} is not installed, and is left out", file=sys.stderr)
    return found


def measure(name, options, found):
    """Run one benchmark. Return its results, or None if it failed, and its seconds."""
    start, run = time.monotonic(), Run(options.tiny, options.repeat, found)
    try:
        BENCHMARKS[name](run)
    except Exception:
        traceback.print_exc()
        return None, time.monotonic() - start
    return report.describe(BENCHMARKS[name], run), time.monotonic() - start


def measure_all(options, found):
    """Timed benchmarks get the machine to themselves. Simulations then share its cores."""
    names, one = options.names or BENCHMARKS, partial(measure, options=options, found=found)
    simulations = [name for name in names if BENCHMARKS[name].__module__ == simulated.__name__]
    yield from ((name, one(name)) for name in names if name not in simulations)
    with ProcessPoolExecutor() as pool:
        yield from zip(simulations, pool.map(one, simulations), strict=True)


def main(words=None):
    """Return 1 if a benchmark failed to run. A missed target is a result, not a failure."""
    options = parse(words)
    results, failed, began = {}, [], time.monotonic()
    for name, (result, seconds) in measure_all(options, find_peers(options)):
        print(f"\n## {name}: {BENCHMARKS[name].__doc__}\n", flush=True)
        if result is None:
            failed.append(name)
            continue
        results[name] = result
        kept = report.save(options.out, name, result)
        if options.publish:
            page.write(page.PATH, kept)
        print(f"{tables.of_benchmark(result)}\n({seconds:.0f} s)", flush=True)

    verdicts = [(name, each["met"]) for name in results for each in results[name]["targets"]]
    missed = dict.fromkeys(name for name, met in verdicts if met is False)
    print(f"\n{tables.summary(results)}")
    for label, names in (("MISSED in", missed), ("FAILED to run", failed)):
        if names:
            print(f"{label}: {', '.join(names)}")
    print(f"Results are in {options.out} ({time.monotonic() - began:.0f} s)")
    return 1 if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that children are ended.
    sys.exit(main())
