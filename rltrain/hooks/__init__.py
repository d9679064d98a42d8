"""The built-in hooks: evaluation, early stopping, logging and progress."""
