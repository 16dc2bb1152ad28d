"""Fuzzes the C extension and the parsers of shards: `python -m tools.fuzz`."""
