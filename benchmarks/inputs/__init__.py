"""The logs and projects that the benchmarks run on."""
