# @package _global_
# Multi-agent PPO: PPO whose critic also reads the state, for several agents.
defaults:
  - ppo

loss:
  critic_keys: [observation, index, state] # (YAML only)
agents:
  state: true # (YAML only)
