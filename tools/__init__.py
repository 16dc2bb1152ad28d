"""Benchmarks, fuzzers and test servers. Run them from the repository root, as `python -m tools.NAME`."""
