# A LeRobot dataset of version 2 or 3.
_target_: rltrain.datasets.read_lerobot
path: ??? # the folder that holds meta and data
obs: null # a list of the features that make up an observation; null: all named observation.*
action: action # the feature that is the action
share: null # of each batch, beside the frames that a collector brings; null: train on the dataset alone
validation: auto # the share of episodes held out for a validation loss; auto: 0.1 without env.id, and else 0
