"""The loopback servers that tests and benchmarks run against."""
