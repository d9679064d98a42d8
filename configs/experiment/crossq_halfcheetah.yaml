# @package _global_
# CrossQ on HalfCheetah-v5, in 100,000 frames (needs the mujoco extra).
defaults:
  - override /loss: crossq

env:
  id: HalfCheetah-v5
loss:
  critic_model:
    hidden_sizes: [384, 384]
  lr: 1.5e-3
  schedules:
    lr: {kind: cosine, end: 3e-4}
  target_entropy: -3 # more exploration than the default of -6 on the envs with six joints
collector:
  frames_per_batch: 6
  init_random_frames: 5000
trainer:
  total_frames: 100_000
  batch_size: 128
  updates_per_frame: 2
