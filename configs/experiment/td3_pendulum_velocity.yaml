# @package _global_
# TD3 with a memory swings Pendulum-v1 up from its angular velocity and its rewards.
defaults:
  - override /loss: td3
  - override /memory: gru
  - override /transforms: [select_indices, vecnorm, reward_scale]

env:
  id: Pendulum-v1
transforms:
  select_indices:
    indices: [2]
  vecnorm:
    rewards: false
  reward_scale:
    scale: 0.125 # since the rewards are inputs too
model:
  hidden_sizes: [64, 64]
memory:
  size: 32
  sequence_length: 16
  burn_in: 48
  last_reward: true
loss:
  gamma: 0.95
  lr: 2e-3
  lr_scales: {actor: 0.25}
  noise_std: 0.5
  final_noise_std: 0.1
  noise_anneal_frames: 10_000
  tau: 0.02
collector:
  frames_per_batch: 10
trainer:
  total_frames: 20_000
  batch_size: 256
recorder:
  interval: 5000
