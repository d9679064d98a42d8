# @package _global_
# DQN balances CartPole-v1.
defaults:
  - override /loss: dqn
  - override /transforms: vecnorm

env:
  id: CartPole-v1
  num_envs: 8
model:
  hidden_sizes: [64, 64]
loss:
  gamma: 0.995
  epsilon_anneal_frames: 10_000
  lr: 2e-3
replay_buffer:
  n_step: 5
collector:
  frames_per_batch: 64
trainer:
  total_frames: 100_000
  batch_size: 128
  average_last: 0
recorder:
  interval: 20_000
