"""Order, reader, transform plan, workers and WebLoader."""
