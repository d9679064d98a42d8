# @package _global_
# PPO swings Pendulum-v1 up, on its tensor twin. Evaluation plays Gymnasium's env.
defaults:
  - override /loss: ppo

env:
  id: Pendulum-v1
  backend: tensor
  num_envs: 16
transforms:
  vecnorm:
    observations: false # they are well scaled already
loss:
  gamma: 0.95
  gae_lambda: 0.8
  noise: gsde
  lr: 4e-3
  lr_schedule: linear
trainer:
  total_frames: 60_000
  batch_size: 256
  epochs: 8
recorder:
  interval: 20_000
