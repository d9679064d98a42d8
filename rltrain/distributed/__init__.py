"""Work in other processes: local ones, Ray actors and the ranks of torch.distributed. Nothing here knows of RL."""
