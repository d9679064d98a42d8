"""Many runs from one command: sweeps and hyperparameter searches."""
