# @package _global_
# Implicit Q-learning: offline, for actions of any kind.
defaults:
  - override /transforms: vecnorm_obs

loss:
  _target_: rltrain.make_iql_loss
  gamma: 0.99
  expectile: 0.7 # 0.5 values the dataset's own policy, and towards 1 its best actions
  beta: 3.0 # an action is cloned with the weight exp(beta * advantage); 0 only clones
  max_weight: 100.0
  num_critics: 2
  tanh_mean: true # keep the mean of continuous actions within their bounds
  critic_model: {} # the model keys in which the critics differ, such as {layer_norm: true}
  image_encoder: null # your own, as file.py:Class
  encoders: {} # a module for single entries of the observation, such as {depth: conv}
  actor_keys: null # the entries of the observation that the actor reads; null: all
  critic_keys: null # likewise for the critic
  lr: 3e-4
  lr_schedule: constant # constant, linear or cosine
  lr_scales: {} # by objective, such as {actor: 0.1}
  schedules: {} # settings that change over the run, such as {tau: linear}
  adam_eps: 1e-8
  max_grad_norm: null
  tau: 0.005 # 1 for hard target updates
  target_interval: 1

trainer:
  updates_per_frame: 1 # with a collector
