# @package _global_
# Conservative Q-learning, on DQN: offline, for discrete actions.
loss:
  _target_: rltrain.make_cql_loss
  gamma: 0.99
  alpha: 1.0 # the weight of the penalty on the values of actions that the dataset lacks
  double_q: true # the trained network picks the next action, and the target network values it
  dueling: true
  noise: epsilon # epsilon or noisy_layers
  epsilon: 1.0 # the chance of a random action at the start
  final_epsilon: 0.05 # and after epsilon_anneal_frames
  epsilon_anneal_frames: 100_000
  init_noise_std: 0.5 # where the scale of noisy layers starts
  image_encoder: null # your own, as file.py:Class
  encoders: {} # a module for single entries of the observation, such as {depth: conv}
  lr: 3e-4
  lr_schedule: constant # constant, linear or cosine
  schedules: {} # settings that change over the run, such as {tau: linear}
  adam_eps: 1e-8
  max_grad_norm: 10.0
  tau: 0.005 # 1 for hard target updates
  target_interval: 1

trainer:
  batch_size: 64 # (YAML only)
  updates_per_frame: 0.25 # with a collector (YAML only)
