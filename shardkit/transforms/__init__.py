"""Splits a user's transform into the steps that shardkit runs itself and those that it calls."""
