"""The format on disk: manifest, indexes, field kinds and records."""
