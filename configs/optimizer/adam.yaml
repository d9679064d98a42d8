# Adam, with torch's defaults.
# It takes betas, weight_decay, amsgrad and maximize, and its eps is loss.adam_eps. They are not written out here, so
# that optimizer._target_=torch.optim.X starts from the defaults of X.
_target_: torch.optim.Adam
