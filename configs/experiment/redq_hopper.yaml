# @package _global_
# REDQ on Hopper-v5 (needs the mujoco extra).
defaults:
  - override /loss: redq
  - override /transforms: vecnorm

env:
  id: Hopper-v5
transforms:
  vecnorm:
    rewards: false # only the observations, whose angles are tiny beside their velocities
model:
  hidden_sizes: [128, 128]
loss:
  lr: 1e-3
  target_entropy: -1.0 # REDQ's authors' choice for this env
trainer:
  batch_size: 128
