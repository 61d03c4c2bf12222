"""Side-by-side timings against the tools that users would pick instead. docs/benchmarks.md has the results."""

import os

# The peer imports ONNX Runtime itself.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
