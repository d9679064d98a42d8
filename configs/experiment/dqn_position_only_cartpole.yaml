# @package _global_
# DQN with a memory plays POPGym's PositionOnlyCartPoleEasy. It needs the popgym extra.
defaults:
  - override /loss: dqn
  - override /memory: gru
  - override /transforms: vecnorm

env:
  id: popgym:popgym-PositionOnlyCartPoleEasy-v0
  num_envs: 8
model:
  hidden_sizes: [64, 64]
  layer_norm: false
memory:
  burn_in: 8
loss:
  epsilon_anneal_frames: 10_000
  final_epsilon: 0.1
  lr: 2e-3
  lr_schedule: linear
  tau: 0.02
replay_buffer:
  n_step: 10
collector:
  frames_per_batch: 64
trainer:
  total_frames: 80_000
  batch_size: 128
  updates_per_frame: 0.125
  average_last: 0
recorder:
  interval: 20_000
