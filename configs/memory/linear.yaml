# A linear memory that holds its last steps exactly, for the actor, and one for the critics.
_target_: rltrain.models.DelayLine
size: 64 # the steps that it holds
channels: 8 # the most numbers that it keeps of each step
sequence_length: null # the steps of a sequence that are learned from; null: 16 on-policy, 8 off-policy
burn_in: null # off-policy: the steps before those, which only fill the memory; null: size - 1
last_action: true # the cell also reads the action before each observation
last_reward: false # and the reward, which a loaded policy must then be given
skip: true # the network after the cell also gets what the cell reads
shared: false # one memory for the actor and the critics
