# @package _global_
# Behaviour cloning on a Minari dataset of Hopper-v5, given as dataset.path (needs the datasets and mujoco extras).
defaults:
  - override /loss: bc
  - override /dataset: minari
  - override /transforms: vecnorm_obs

env:
  id: Hopper-v5
model:
  hidden_sizes: [128, 128]
loss:
  lr: 1e-3
  lr_schedule: linear
trainer:
  total_updates: 40_000
  batch_size: 256
