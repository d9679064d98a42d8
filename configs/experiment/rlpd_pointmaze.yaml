# @package _global_
# RLPD on PointMaze's sparse U-maze, with demonstrations as dataset.path (needs the datasets and robotics extras).
defaults:
  - override /loss: rlpd
  - override /dataset: minari
  - override /transforms: vecnorm_obs

env:
  id: gymnasium_robotics:PointMaze_UMaze-v3
  log_info: {success: max}
model:
  hidden_sizes: [64, 64]
loss:
  lr: 2e-3
  tau: 0.02
  alpha: 0.3
  num_critics: 2
  subset_size: 1
replay_buffer:
  n_step: 3
collector:
  frames_per_batch: 10
  init_random_frames: 300
trainer:
  total_frames: 30_000
  updates_per_frame: 2
recorder:
  interval: 2000
