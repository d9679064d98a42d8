# D4RL's flat HDF5 files.
_target_: rltrain.datasets.read_d4rl
path: ??? # a file, or a folder of them
episode_length: null # the time limit, for old files that have no timeouts
share: null # of each batch, beside the frames that a collector brings; null: train on the dataset alone
validation: auto # the share of episodes held out for a validation loss; auto: 0.1 without env.id, and else 0
