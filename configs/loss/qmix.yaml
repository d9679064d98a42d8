# @package _global_
# QMIX: DQN for a team with a common reward, whose value a network mixes from its agents' values.
defaults:
  - dqn

loss:
  _target_: rltrain.make_qmix_loss
  mixing_size: 32 # the width of the mixer's hidden layer
  hypernet_size: 64 # and of the networks that make its weights
agents:
  state: true # (YAML only)
