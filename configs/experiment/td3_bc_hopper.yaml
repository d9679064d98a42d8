# @package _global_
# TD3+BC on a Minari dataset of Hopper-v5, given as dataset.path (needs the datasets and mujoco extras).
defaults:
  - override /loss: td3_bc
  - override /dataset: minari
  - override /transforms: vecnorm_obs

env:
  id: Hopper-v5
model:
  hidden_sizes: [128, 128]
loss:
  alpha: 5.0
  lr: 1e-3
  lr_schedule: linear
  tau: 0.02
replay_buffer:
  n_step: 3 # with the quicker targets, values spread in a twenty-fifth of the paper's updates
trainer:
  total_updates: 40_000
  batch_size: 256
