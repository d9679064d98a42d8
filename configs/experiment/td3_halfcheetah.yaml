# @package _global_
# TD3 on HalfCheetah-v5 (needs the mujoco extra).
defaults:
  - override /loss: td3

env:
  id: HalfCheetah-v5
collector:
  init_random_frames: 10_000
