# Any env: env.id is a registered id, module:Id or file.py:Class, or a list of these.
id: ???
kwargs: {}
tasks: null # several in one batch: {name: {id: ..., kwargs: {...}}}, over the id and kwargs above
num_envs: 1
backend: auto # or gymnasium, dm_control, gym, envpool, tensor, gymnax, jumanji, playground, brax, pettingzoo, vmas, smax
max_episode_steps: null # in the env's own steps; null: its own limit
frame_skip: 1 # steps for which each action is repeated
from_pixels: false # observe rendered frames
wrappers: [] # Gymnasium's or your own: [Name, {_target_: file.py:Class, argument: value}]
action_mask: false # keep to the legal actions in info["action_mask"] or action_masks()
action_limit: null # the bound to use where the action space is unbounded
log_info: {} # values of the info to log for each episode: {key: sum, mean, last, min, max or rate}
