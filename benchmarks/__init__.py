"""Side-by-side timings against the tools that users would pick instead. docs/benchmarks.md has the results."""
