"""Converts raw values into columns, classes, shapes and arrays."""
