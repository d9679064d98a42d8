# @package _global_
# DQN learns tic-tac-toe by self-play (needs the pettingzoo extra).
defaults:
  - override /loss: dqn

env:
  id: pettingzoo.classic.tictactoe_v3
  num_envs: 16
model:
  hidden_sizes: [128, 128]
  layer_norm: false
loss:
  gamma: 0.95
  lr: 1e-3
  lr_schedule: linear
  tau: 0.02
  final_epsilon: 0.3 # to meet the positions that a careless opponent leads to
  epsilon_anneal_frames: 20_000
trainer:
  total_frames: 250_000
  batch_size: 256
  updates_per_frame: 0.125
  average_last: 0
recorder:
  interval: 50_000
  episodes: 200
