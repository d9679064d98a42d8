# @package _global_
# TD3 with a memory swings Pendulum-v1 up from its angular velocity alone.
defaults:
  - override /loss: td3
  - override /memory: gru
  - override /transforms: [select_indices, vecnorm]

env:
  id: Pendulum-v1
transforms:
  select_indices:
    indices: [2]
  vecnorm:
    rewards: false
model:
  hidden_sizes: [64, 64]
loss:
  gamma: 0.95
  lr: 1e-3
  tau: 0.01
collector:
  frames_per_batch: 10
trainer:
  total_frames: 20_000
  batch_size: 256
recorder:
  interval: 5000
