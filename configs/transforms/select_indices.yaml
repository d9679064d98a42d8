# Keep only some elements of an array.
select_indices:
  _target_: rltrain.transforms.SelectIndices
  indices: ??? # along the last axis, such as [0,2]
  keys: null # null: every Box
