# @package _global_
# PPO plays Jumanji's Snake, keeping to its action mask. It needs the jumanji extra.
defaults:
  - override /loss: ppo

env:
  id: Snake-v1
  backend: jumanji
  num_envs: 128
loss:
  actor_keys: [grid]
  critic_keys: [grid]
  gamma: 0.9
  gae_lambda: 0.8
  entropy_coef: 0.01
  lr: 1e-3
  lr_schedule: linear
  shared_trunk: true
model:
  hidden_sizes: [128, 64]
  activation: relu
collector:
  frames_per_batch: 4096
trainer:
  total_frames: 1_000_000
  batch_size: 512
  epochs: 3
recorder:
  interval: 250_000
