# @package _global_
# TD3 on HalfCheetah-v5 (needs the mujoco extra).
defaults:
  - override /loss: td3
  - override /transforms: vecnorm

env:
  id: HalfCheetah-v5
transforms:
  vecnorm:
    rewards: false # only the observations
loss:
  critic_model:
    layer_norm: true
collector:
  init_random_frames: 10_000
