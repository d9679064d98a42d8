# @package _global_
# PPO with the linear memory plays POPGym's RepeatPreviousMedium. It needs the popgym extra.
defaults:
  - override /loss: ppo
  - override /memory: linear

env:
  id: popgym:popgym-RepeatPreviousMedium-v0
  num_envs: 16
loss:
  gamma: 0.5
  lr: 1e-3
  lr_schedule: linear
trainer:
  total_frames: 100_000
  batch_size: 256
  epochs: 4
recorder:
  interval: 25_000
