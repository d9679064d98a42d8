# @package _global_
# TD3+BC on a Minari dataset of Pendulum-v1, given as dataset.path (needs the datasets extra).
defaults:
  - override /loss: td3_bc
  - override /dataset: minari

env:
  id: Pendulum-v1
model:
  hidden_sizes: [64, 64]
loss:
  gamma: 0.98
  lr: 1e-3
trainer:
  total_updates: 20_000
  batch_size: 256
recorder:
  interval: 5000
