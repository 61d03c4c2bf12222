"""The serving benchmarks: `python -m benchmarks.serving`."""
