"""Lays annotations over a dataset that shardkit wrote. What they do not mention stays as it is."""
