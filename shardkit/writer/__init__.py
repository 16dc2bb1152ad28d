"""Writes a source's samples as shards."""
