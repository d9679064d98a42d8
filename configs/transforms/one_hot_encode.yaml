# Read whole numbers as codes, which the networks get one-hot.
one_hot_encode:
  _target_: rltrain.transforms.OneHotEncode
  classes: ??? # the codes go from 0 to one below this
  keys: null # null: every Box of integers
