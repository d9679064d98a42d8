# @package _global_
# MAPPO: three agents cover three landmarks without colliding (needs the pettingzoo extra).
defaults:
  - override /loss: mappo

env:
  id: mpe2.simple_spread_v4
  num_envs: 8
model:
  hidden_sizes: [128, 128]
  activation: relu
loss:
  gamma: 0.85
  gae_lambda: 0.9
  entropy_coef: 0.005
  lr: 1e-3
  lr_schedule: linear
collector:
  frames_per_batch: 2000
trainer:
  total_frames: 300_000
  batch_size: 250
  epochs: 10
recorder:
  interval: 100_000
