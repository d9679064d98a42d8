# @package _global_
# Value decomposition: DQN for a team with a common reward, whose value is the sum of its agents' values.
defaults:
  - dqn

loss:
  _target_: rltrain.make_vdn_loss
