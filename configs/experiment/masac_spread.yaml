# @package _global_
# MASAC: three agents cover three landmarks, with continuous actions (needs the pettingzoo extra).
defaults:
  - override /loss: masac

env:
  id: mpe2.simple_spread_v4
  kwargs: {continuous_actions: true}
  num_envs: 8
model:
  hidden_sizes: [128, 128]
loss:
  gamma: 0.9
  alpha: 0.01
  lr: 1e-3
  lr_schedule: linear
  tau: 0.01
trainer:
  total_frames: 200_000
  batch_size: 128
  updates_per_frame: 0.125
recorder:
  interval: 50_000
