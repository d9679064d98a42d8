# @package _global_
# VDN: three agents cover three landmarks without colliding (needs the pettingzoo extra).
defaults:
  - override /loss: vdn

env:
  id: mpe2.simple_spread_v4
  num_envs: 8
model:
  hidden_sizes: [128, 128]
  layer_norm: false
loss:
  gamma: 0.9
  lr: 1e-3
  lr_schedule: linear
  tau: 0.01
  epsilon_anneal_frames: 30_000
  final_epsilon: 0.05
trainer:
  total_frames: 200_000
  batch_size: 128
  updates_per_frame: 0.125
  average_last: 0
recorder:
  interval: 50_000
