"""What the benchmarks run in other processes.

A program takes its arguments as one JSON object. ``calling`` and ``listening`` hold functions for
``runner``.
"""
