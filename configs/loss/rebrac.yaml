# @package _global_
# Revisited behaviour-regularised actor-critic: offline, for continuous actions.
loss:
  _target_: rltrain.make_rebrac_loss
  gamma: 0.99
  actor_bc_coef: 0.01 # the actor's penalty for leaving the dataset's action
  critic_bc_coef: 0.01 # the same penalty at the next step, in the critics' target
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
  critic_model: {layer_norm: true} # the model keys in which the critics differ
  image_encoder: null # your own, as file.py:Class
  encoders: {} # a module for single entries of the observation, such as {depth: conv}
  actor_keys: null # the entries of the observation that the actor reads; null: all
  critic_keys: null # likewise for the critic
  lr: 1e-3
  lr_schedule: constant # constant, linear or cosine
  lr_scales: {} # by objective, such as {actor: 0.1}
  schedules: {} # settings that change over the run, such as {tau: linear}
  adam_eps: 1e-8
  max_grad_norm: null
  tau: 0.005 # 1 for hard target updates
  target_interval: ${loss.actor_interval} # the targets move when the actor does

model:
  hidden_sizes: [256, 256, 256] # (YAML only)
trainer:
  batch_size: 1024 # (YAML only)
