"""Finds, opens and reads datasets: shardkit's own shards, and other tools' WebDataset tars."""
