# Trajectories that the imitation library saved.
_target_: rltrain.datasets.read_imitation
path: ??? # an .npz, Arrow or Parquet file, or a folder of them
share: null # of each batch, beside the frames that a collector brings; null: train on the dataset alone
validation: auto # the share of episodes held out for a validation loss; auto: 0.1 without env.id, and else 0
