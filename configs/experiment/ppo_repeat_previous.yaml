# @package _global_
# PPO with a memory plays POPGym's RepeatPreviousEasy. It needs the popgym extra.
defaults:
  - override /loss: ppo
  - override /memory: gru

env:
  id: popgym:popgym-RepeatPreviousEasy-v0
  num_envs: 16
loss:
  gamma: 0.5
  lr: 1e-3
  lr_schedule: linear
trainer:
  total_frames: 200_000
  batch_size: 256
  epochs: 4
recorder:
  interval: 50_000
