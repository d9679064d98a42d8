# @package _global_
# Proximal policy optimisation: on-policy, for continuous and discrete actions.
defaults:
  - override /transforms: vecnorm
  - override /replay_buffer: none

loss:
  _target_: rltrain.make_ppo_loss
  gamma: 0.99
  gae_lambda: 0.95
  clip: 0.2
  entropy_coef: 0.0
  value_coef: 0.5
  value_clip: null
  normalize_advantage: true
  target_kl: null # leave a rollout after the epoch whose mean KL divergence passes this
  noise: gaussian # gaussian or gsde
  init_log_std: null # null: 0, or -2 with gsde
  tanh_mean: false # keep the mean of continuous actions within their bounds, as bc does
  gsde_interval: 8 # steps until an env draws a new noise matrix
  shared_trunk: null # null: only if the observations hold an image
  image_encoder: null # your own, as file.py:Class
  encoders: {} # a module for single entries of the observation, such as {depth: conv}
  actor_keys: null # the entries of the observation that the actor reads; null: all
  critic_keys: null # likewise for the critic
  lr: 3e-4
  lr_schedule: constant # constant, linear or cosine
  schedules: {} # settings that change over the run, such as {clip: linear}
  adam_eps: 1e-5
  max_grad_norm: 0.5

model:
  hidden_sizes: [64, 64] # (YAML only)
  activation: tanh # (YAML only)
collector:
  frames_per_batch: ${whole_steps:2048,${env.num_envs},auto} # auto: at least 8 steps of a batched simulator
trainer:
  batch_size: 64 # (YAML only)
  epochs: 10
