# @package _global_
# PPO balances CartPole-v1, on its tensor twin. Evaluation plays Gymnasium's env.
defaults:
  - override /loss: ppo

env:
  id: CartPole-v1
  backend: tensor
  num_envs: 16
loss:
  lr: 3e-3
  lr_schedule: linear
model:
  hidden_sizes: [32, 32]
trainer:
  total_frames: 120_000
  batch_size: 256
  epochs: 4
recorder:
  interval: 30_000
