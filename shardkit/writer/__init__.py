"""Prepare samples, pack shards, commit the dataset."""
