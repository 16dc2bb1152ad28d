"""shardkit beside other loaders, on the same cores in one run. docs/benchmark.md gives the method."""
