"""One reader for each format of file. A reader yields episodes and nothing else."""
