# robomimic's demonstrations in HDF5.
_target_: rltrain.datasets.read_robomimic
path: ??? # a file, or a folder of them
obs: null # a list of the keys that make up an observation; null: all
split: null # a key under mask, such as train; null: all demonstrations
share: null # of each batch, beside the frames that a collector brings; null: train on the dataset alone
validation: auto # the share of episodes held out for a validation loss; auto: 0.1 without env.id, and else 0
