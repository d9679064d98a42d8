# @package _global_
# SAC on Walker2d-v5 (needs the mujoco extra).
defaults:
  - override /loss: sac

env:
  id: Walker2d-v5
loss:
  lr: 1e-3 # as in Tianshou's MuJoCo benchmark
  tau: 0.005
collector:
  init_random_frames: 5000
