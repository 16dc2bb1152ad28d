"""The worker processes that decode batches, and the memory that they share with the loader."""
