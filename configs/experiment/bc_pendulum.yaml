# @package _global_
# Behaviour cloning on a Minari dataset of Pendulum-v1, given as dataset.path (needs the datasets extra).
defaults:
  - override /loss: bc
  - override /dataset: minari

env:
  id: Pendulum-v1
model:
  hidden_sizes: [64, 64]
trainer:
  total_updates: 20_000
  batch_size: 256
recorder:
  interval: 5000
