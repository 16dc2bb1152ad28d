"""Turns what a format's reader collected into splits of samples, with notes for the user."""
