# @package _global_
# CrossQ: SAC with batch renormalisation in place of target networks, which needs fewer frames.
defaults:
  - override /optimizer: adam_low_momentum

loss:
  _target_: rltrain.make_crossq_loss
  gamma: 0.99
  num_critics: 2
  alpha: 1.0 # the temperature, or where it starts
  learn_alpha: true
  target_entropy: null # null: minus the number of action dimensions
  actor_interval: 3
  noise: gaussian # gaussian or gsde
  gsde_interval: 8 # steps until an env draws a new noise matrix
  critic_model: {} # the model keys in which the critics differ, such as {hidden_sizes: [2048, 2048]}
  image_encoder: null # your own, as file.py:Class
  encoders: {} # a module for single entries of the observation, such as {depth: conv}
  actor_keys: null # the entries of the observation that the actor reads; null: all
  critic_keys: null # likewise for the critic
  lr: 1e-3
  lr_schedule: constant # constant, linear or cosine
  lr_scales: {} # by objective, such as {actor: 0.1}
  schedules: {} # settings that change over the run, such as {lr: linear}
  adam_eps: 1e-5
  max_grad_norm: null

model:
  batch_renorm: true # (YAML only)
collector:
  init_random_frames: 1000 # (YAML only)
trainer:
  updates_per_frame: 1
  average_last: 0.05 # (YAML only)
