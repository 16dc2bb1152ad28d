"""Which samples each rank gets, in what order, and how a position in that order is saved."""
