# Stochastic gradient descent, with or without momentum.
_target_: torch.optim.SGD
momentum: 0
dampening: 0
weight_decay: 0
nesterov: false
