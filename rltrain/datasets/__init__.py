"""Learning from data: the episodes that a reader yields, and their way into a replay buffer."""

from rltrain.datasets.dataset import Dataset
from rltrain.datasets.episode import Episode, split_episodes
from rltrain.datasets.formats.atari_dqn import read_atari_dqn
from rltrain.datasets.formats.d4rl import read_d4rl
from rltrain.datasets.formats.gen_dgrl import read_gen_dgrl
from rltrain.datasets.formats.imitation import read_imitation
from rltrain.datasets.formats.lerobot import read_lerobot
from rltrain.datasets.formats.minari import read_minari
from rltrain.datasets.formats.robomimic import read_robomimic
from rltrain.datasets.formats.roboset import read_roboset
from rltrain.datasets.formats.table import read_table
from rltrain.datasets.formats.vd4rl import read_vd4rl

__all__ = [
    "Dataset",
    "Episode",
    "read_atari_dqn",
    "read_d4rl",
    "read_gen_dgrl",
    "read_imitation",
    "read_lerobot",
    "read_minari",
    "read_robomimic",
    "read_roboset",
    "read_table",
    "read_vd4rl",
    "split_episodes",
]
