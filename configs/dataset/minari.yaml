# A Minari dataset, such as those that rltrain collect writes.
_target_: rltrain.datasets.read_minari
path: ??? # its folder, or its id in the local Minari root
share: null # of each batch, beside the frames that a collector brings; null: train on the dataset alone
validation: auto # the share of episodes held out for a validation loss; auto: 0.1 without env.id, and else 0
