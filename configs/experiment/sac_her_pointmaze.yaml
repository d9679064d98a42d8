# @package _global_
# SAC with hindsight rolls a ball through a U-shaped maze, from a sparse reward (needs the robotics extra).
defaults:
  - override /loss: sac
  - override /replay_buffer: hindsight
  - override /transforms: vecnorm_obs

env:
  id: gymnasium_robotics:PointMaze_UMaze-v3
  log_info: {success: max}
model:
  hidden_sizes: [64, 64]
loss:
  gamma: 0.98
  lr: 2e-3
  lr_schedule: linear
  tau: 0.02
  alpha: 0.1
  critic_model: {layer_norm: true}
collector:
  frames_per_batch: 10
trainer:
  total_frames: 50_000
