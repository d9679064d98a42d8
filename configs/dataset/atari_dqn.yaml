# The Atari DQN Replay dataset. Use it with transforms=atari.
_target_: rltrain.datasets.read_atari_dqn
path: ??? # a replay_logs folder
shards: null # a list of the shards' numbers, of a million frames each; null: all
share: null # of each batch, beside the frames that a collector brings; null: train on the dataset alone
validation: auto # the share of episodes held out for a validation loss; auto: 0.1 without env.id, and else 0
