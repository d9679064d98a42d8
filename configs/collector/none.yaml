# No collector, for training on a dataset alone.
