"""What Stable-Baselines3 and the RL Baselines3 Zoo call rltrain's settings, so that an error can name the right key."""

import re
from collections.abc import Collection

# Each text completes "In rltrain, NAME is ...". docs/stable-baselines3.md shows the same table.
_TABLE = {
    "algo": "the group `loss`, as in `loss=sac`",
    "env_id": "`env.id`",
    "env_kwargs": "`env.kwargs`",
    "n_envs": "`env.num_envs`",
    "env_wrapper wrapper_class": "`env.wrappers`",
    "vec_env vec_env_cls": "the group `collector`: `collector=parallel` steps the envs in processes",
    "n_timesteps total_timesteps": "`trainer.total_frames`",
    "learning_rate": "`loss.lr`",
    "gamma": "`loss.gamma`",
    "batch_size": "`trainer.batch_size`",
    "max_grad_norm": "`loss.max_grad_norm`",
    "n_steps": "`collector.frames_per_batch` for PPO (multiply it by the number of envs), else `replay_buffer.n_step`",
    "n_epochs": "`trainer.epochs`",
    "gae_lambda": "PPO's `loss.gae_lambda`",
    "clip_range": "PPO's `loss.clip`",
    "clip_range_vf": "PPO's `loss.value_clip`",
    "vf_coef": "PPO's `loss.value_coef`",
    "normalize_advantage": "PPO's `loss.normalize_advantage`",
    "target_kl": "PPO's `loss.target_kl`",
    "ent_coef": "PPO's `loss.entropy_coef`, or SAC's `loss.alpha`, which `loss.learn_alpha=false` holds fixed",
    "target_entropy": "SAC's `loss.target_entropy`",
    "buffer_size": "`replay_buffer.size`",
    "learning_starts": "`collector.init_random_frames`",
    "train_freq": "`collector.frames_per_batch` (multiply it by the number of envs)",
    "gradient_steps": "`trainer.updates_per_frame` (divide it by the frames of one batch)",
    "tau": "`loss.tau`",
    "target_update_interval": "`loss.target_interval`, which counts updates",
    "goal_selection_strategy": "`replay_buffer.strategy`, with hindsight replay",
    "n_sampled_goal": "`replay_buffer.relabel_share`, which is k / (k + 1) for k goals",
    "replay_buffer_class replay_buffer_kwargs": "the group `replay_buffer` and its keys",
    "optimize_memory_usage": "not needed: replay keeps each image once",
    "policy_delay": "`loss.actor_interval`",
    "target_policy_noise": "TD3's `loss.target_noise_std`",
    "target_noise_clip": "TD3's `loss.target_noise_clip`",
    "action_noise noise_type": "`loss.noise=gaussian` or `loss.noise=ou`, with `loss.noise_std`",
    "use_sde": "`loss.noise=gsde`",
    "sde_sample_freq": "`loss.gsde_interval`",
    "exploration_initial_eps": "DQN's `loss.epsilon`",
    "exploration_final_eps": "DQN's `loss.final_epsilon`",
    "exploration_fraction": "DQN's `loss.epsilon_anneal_frames` (multiply it by the total frames)",
    "n_critics": "`loss.num_critics`",
    "n_quantiles": "TQC's `loss.num_quantiles`",
    "top_quantiles_to_drop_per_net": "TQC's `loss.dropped_quantiles`",
    "policy": "not needed: the observation space chooses the encoder",
    "policy_kwargs": "the keys of `model`, such as `model.hidden_sizes`",
    "net_arch": "`model.hidden_sizes`",
    "activation_fn": "`model.activation`",
    "lstm_hidden_size": "`memory.size`, with `memory=lstm`",
    "shared_lstm": "`memory.shared`, with `memory=lstm`",
    "log_std_init": "PPO's `loss.init_log_std`",
    "ortho_init": "always on for PPO, unless `model._target_` names a network of your own",
    "features_extractor_class features_extractor_kwargs": "`loss.image_encoder`, or `loss.encoders` for a Dict",
    "share_features_extractor": "PPO's `loss.shared_trunk`, which shares the hidden layers too",
    "optimizer_class optimizer_kwargs": "the group `optimizer` and its keys, as in `optimizer=adamw`",
    "normalize": "`transforms=vecnorm`",
    "norm_obs": "`transforms.vecnorm.observations`",
    "norm_reward": "`transforms.vecnorm.rewards`",
    "clip_obs clip_reward": "`transforms.vecnorm.clip`",
    "frame_stack n_stack": "`transforms.frame_stack.frames`, with `+transforms=frame_stack`",
    "callback": "`trainer.hooks`",
    "eval_freq": "`recorder.interval`, which counts the frames of all envs",
    "eval_episodes n_eval_episodes": "`recorder.episodes`",
    "eval_env eval_env_kwargs": "`recorder.env`",
    "reward_threshold": "`trainer.target_return`",
    "max_no_improvement_evals": "`trainer.patience`",
    "save_freq": "`trainer.checkpoint_interval`, which counts the frames of all envs",
    "trained_agent": "`trainer.init_from`",
    "tensorboard_log log_folder": "`hydra.run.dir`, the run's folder",
    "tb_log_name": "`name`",
    "progress_bar verbose": "`trainer.progress`",
    "num_threads": "`threads`",
}
SYNONYMS = {name: text for names, text in _TABLE.items() for name in names.split()}

_MAKERS = {
    "env": "make_env",
    "loss": "the loss's maker",
    "model": "rltrain.models.MLP",
    "collector": "make_collector",
    "replay_buffer": "make_replay_buffer",
    "trainer": "make_trainer",
    "recorder": "Recorder",
}


def keys_for(name: str) -> list[str]:
    """rltrain's keys for another library's name."""
    return re.findall(r"`\+?([\w.]+)", SYNONYMS.get(name, ""))


def translate(name: str) -> str:
    """A sentence that says what rltrain calls ``name``."""
    return f"In rltrain, {name} is {SYNONYMS[name].replace('`', '')}."


def translate_keyword(name: str, keywords: Collection[str]) -> str:
    """The same for a call from Python, of a function that takes these ``keywords``."""
    places = [key.rpartition(".")[::2] for key in keys_for(name)]
    if here := [keyword for _, keyword in places if keyword in keywords]:
        return f"{translate(name)} Here, pass {here[0]}=."
    elsewhere = [f"{keyword}= to {_MAKERS[section]}" for section, keyword in places if section in _MAKERS]
    return translate(name) + (f" From Python, pass {' or '.join(dict.fromkeys(elsewhere))}." if elsewhere else "")
