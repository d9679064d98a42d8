# @package _global_
# Behaviour cloning: imitates the actions of a dataset, of any kind, and needs no rewards.
defaults:
  - override /transforms: vecnorm_obs

loss:
  _target_: rltrain.make_bc_loss
  entropy_coef: 0.0
  tanh_mean: true # keep the mean of continuous actions within their bounds
  image_encoder: null # your own, as file.py:Class
  encoders: {} # a module for single entries of the observation, such as {depth: conv}
  actor_keys: null # the entries of the observation that the actor reads; null: all
  lr: 1e-3
  lr_schedule: constant # constant, linear or cosine
  schedules: {} # settings that change over the run, such as {entropy_coef: linear}
  adam_eps: 1e-8
  max_grad_norm: null

trainer:
  updates_per_frame: 1 # with a collector
