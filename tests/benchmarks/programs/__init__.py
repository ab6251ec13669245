"""What the benchmarks run in other processes. Each takes its arguments as one JSON object."""
