# RoboSet's trials in HDF5, from simulation or a real robot.
_target_: rltrain.datasets.read_roboset
path: ??? # a file, or a folder of them
obs: null # a list of the keys that make up an observation; null: observations, or a real robot's qp_* and qv_*
share: null # of each batch, beside the frames that a collector brings; null: train on the dataset alone
validation: auto # the share of episodes held out for a validation loss; auto: 0.1 without env.id, and else 0
