"""The learning rules, one file each."""

from rltrain.losses.ddpg import DDPGLoss, make_ddpg_loss
from rltrain.losses.dqn import DQNLoss, make_dqn_loss
from rltrain.losses.functional import clipped_surrogate, generalised_advantages, quantile_td_loss, td_loss
from rltrain.losses.loss import Batch, Loss, Objective, frozen_copy, loss_maker
from rltrain.losses.networks import actor_and_critics
from rltrain.losses.ppo import PPOLoss, make_ppo_loss
from rltrain.losses.redq import REDQLoss, make_redq_loss
from rltrain.losses.sac import SACLoss, make_sac_loss
from rltrain.losses.td3 import TD3Loss, make_td3_loss
from rltrain.losses.tqc import TQCLoss, make_tqc_loss
from rltrain.losses.variants import maker_of

__all__ = [
    "Batch",
    "DDPGLoss",
    "DQNLoss",
    "Loss",
    "Objective",
    "PPOLoss",
    "REDQLoss",
    "SACLoss",
    "TD3Loss",
    "TQCLoss",
    "actor_and_critics",
    "clipped_surrogate",
    "frozen_copy",
    "generalised_advantages",
    "loss_maker",
    "make_ddpg_loss",
    "make_dqn_loss",
    "make_ppo_loss",
    "make_redq_loss",
    "make_sac_loss",
    "make_td3_loss",
    "make_tqc_loss",
    "maker_of",
    "quantile_td_loss",
    "td_loss",
]
