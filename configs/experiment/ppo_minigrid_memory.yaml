# @package _global_
# PPO with a memory goes back to see the cue in MiniGrid's MemoryS7. It needs the minigrid extra.
defaults:
  - override /loss: ppo
  - override /memory: gru
  - override /transforms: [select_keys, select_indices, one_hot_encode, vecnorm]

env:
  id: minigrid:MiniGrid-MemoryS7-v0
  num_envs: 64
transforms:
  select_keys:
    keys: [image]
  select_indices:
    indices: [0] # of each cell in view, only the kind of object
  one_hot_encode:
    classes: 11
memory:
  sequence_length: 32
  shared: true
loss:
  entropy_coef: 0.04
  lr: 1e-3
  lr_schedule: linear
trainer:
  total_frames: 800_000
  batch_size: 256
  epochs: 4
recorder:
  interval: 100_000
