"""Timings against other libraries, measured side by side. Run `python -m benchmarks --help`."""
