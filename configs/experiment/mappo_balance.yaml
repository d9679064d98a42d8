# @package _global_
# MAPPO: four agents carry a ball on a beam to a goal, in VMAS (needs the vmas extra).
defaults:
  - override /loss: mappo

env:
  id: balance
  backend: vmas
  kwargs: {n_agents: 4}
  max_episode_steps: 100
  num_envs: 200
model:
  hidden_sizes: [64, 64]
loss:
  gae_lambda: 0.9
  lr: 1e-3
  lr_schedule: linear
collector:
  frames_per_batch: 20_000
trainer:
  total_frames: 2_000_000
  batch_size: 500
  epochs: 8
recorder:
  interval: 400_000
  episodes: 100
