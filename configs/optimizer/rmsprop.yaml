# RMSprop, as in A2C and the first DQN.
_target_: torch.optim.RMSprop
alpha: 0.99 # how slowly the mean of the squared gradients moves
eps: 1e-8
weight_decay: 0
momentum: 0
centered: false
