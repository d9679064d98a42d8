# @package _global_
# Deep Q-learning, double and dueling: off-policy, for discrete actions.
defaults:
  - override /model: small_mlp

loss:
  _target_: rltrain.make_dqn_loss
  gamma: 0.99
  double_q: true # the trained network picks the next action, and the target network values it
  dueling: true
  noise: epsilon # epsilon or noisy_layers
  epsilon: 1.0 # the chance of a random action at the start
  final_epsilon: 0.15 # and after epsilon_anneal_frames (YAML only)
  epsilon_anneal_frames: 20_000 # (YAML only)
  init_noise_std: 0.5 # where the scale of noisy layers starts
  image_encoder: null # your own, as file.py:Class
  encoders: {} # a module for single entries of the observation, such as {depth: conv}
  lr: 1e-3 # (YAML only)
  lr_schedule: cosine # constant, linear or cosine (YAML only)
  schedules: {} # settings that change over the run, such as {tau: linear}
  adam_eps: 1e-8
  max_grad_norm: 10.0
  tau: 0.02 # 1 for hard target updates (YAML only)
  target_interval: 1

collector:
  init_random_frames: 1000 # (YAML only)
trainer:
  updates_per_frame: 0.25 # (YAML only)
  average_last: 0.4 # steadier than the latest weights' policy (YAML only)
