"""The statistics accumulator and the fold over a dataset."""
