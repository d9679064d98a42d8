# @package _global_
# MASAC: three agents cover three landmarks, with continuous actions (needs the pettingzoo extra).
defaults:
  - override /loss: masac

env:
  id: mpe2.simple_spread_v4
  kwargs: {continuous_actions: true}
  num_envs: 8
agents:
  state: false
model:
  hidden_sizes: [128, 128]
loss:
  critic_keys: [observation, index, actions] # an agent's own observation shows every position already
  gamma: 0.85
  alpha: 0.003
  learn_alpha: false
  lr: 1e-3
  lr_schedule: linear
  tau: 0.02
trainer:
  total_frames: 150_000
  batch_size: 64
  updates_per_frame: 0.25
recorder:
  interval: 50_000
