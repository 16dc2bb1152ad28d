"""Per-batch work in the training process, on the batch's own device."""
