# @package _global_
# TD3 whose actor stays near the actions of a dataset: offline, for continuous actions.
defaults:
  - override /transforms: vecnorm_obs

loss:
  _target_: rltrain.make_td3_bc_loss
  gamma: 0.99
  alpha: 2.5 # the weight of the value against cloning; 0 only clones
  num_critics: 2
  target_noise_std: 0.2 # smooths the target over nearby actions
  target_noise_clip: 0.5
  actor_interval: 2
  noise: gaussian # gaussian, ou (Ornstein-Uhlenbeck) or gsde
  noise_std: 0.1
  final_noise_std: null # what it has become after noise_anneal_frames; null: it stays
  noise_anneal_frames: 100_000
  ou_theta: 0.15
  gsde_interval: 8 # steps until an env draws a new noise matrix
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
  target_interval: ${loss.actor_interval} # the targets move when the actor does

trainer:
  updates_per_frame: 1 # with a collector
