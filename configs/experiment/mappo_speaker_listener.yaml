# @package _global_
# MAPPO: a speaker that cannot move tells a listener which landmark to go to (needs the pettingzoo extra).
defaults:
  - override /loss: mappo

env:
  id: mpe2.simple_speaker_listener_v4
  num_envs: 8
model:
  hidden_sizes: [64, 64]
  activation: relu
loss:
  gamma: 0.9
  gae_lambda: 0.9
  entropy_coef: 0.01
  lr: 2e-3
  lr_schedule: linear
collector:
  frames_per_batch: 2000
trainer:
  total_frames: 150_000
  batch_size: 250
  epochs: 10
recorder:
  interval: 50_000
