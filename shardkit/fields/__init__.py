"""The kinds of field that a sample can have, and how their values are held."""
