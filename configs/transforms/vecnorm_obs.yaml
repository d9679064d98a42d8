# Normalise observations by running statistics, and leave rewards as they are.
vecnorm:
  _target_: rltrain.VecNorm
  observations: true
  rewards: false # (YAML only)
  gamma: ${oc.select:loss.gamma,0.99}
  decay: 1.0 # below 1, each frame fades the ones before it by this factor
  clip: 10.0
