# Adam with decoupled weight decay. Its eps is loss.adam_eps.
_target_: torch.optim.AdamW
betas: [0.9, 0.999]
weight_decay: 0.01
amsgrad: false
