# @package _global_
# PPO with a memory balances CartPole-v1 from its positions alone.
defaults:
  - override /loss: ppo
  - override /memory: gru
  - override /transforms: [select_indices, vecnorm]

env:
  id: CartPole-v1
  num_envs: 8
transforms:
  select_indices:
    indices: [0, 2]
loss:
  normalize_advantage: false # once it balances, normalised advantages are only noise
  lr: 1e-3
  lr_schedule: linear
collector:
  frames_per_batch: 1024
trainer:
  total_frames: 99_000
  batch_size: 128
recorder:
  interval: 20_000
