"""Lists a source's files, matches them by name, and reads their text."""
