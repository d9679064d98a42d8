"""The rows of the table, in the order in which they run, and the scores that others have published."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    recipe: str
    frames: int
    seeds: int  # how many. Tune on seeds from 100 up, so that these stay held out
    interval: int  # frames between the points of its curve
    minutes: float  # roughly, for one seed on one core
    first_seed: int = 0  # above any whose scores have led to a change of the recipe

    @property
    def all_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)

    @property
    def name(self) -> str:
        return f"{self.recipe}_{short(self.frames).lower()}"


def short(frames: int) -> str:
    return f"{frames / 1e6:g}M" if frames >= 1e6 else f"{frames / 1e3:g}k"


ROWS = [
    Row("ppo_halfcheetah", 1_000_000, 5, 100_000, 3),
    Row("ppo_hopper", 1_000_000, 5, 100_000, 3.5),
    Row("ppo_walker2d", 1_000_000, 5, 100_000, 3.5),
    Row("sac_halfcheetah", 100_000, 3, 5000, 7),
    Row("sac_hopper", 100_000, 3, 5000, 7),
    Row("sac_walker2d", 100_000, 3, 5000, 7),
    Row("crossq_halfcheetah", 100_000, 3, 5000, 15, first_seed=8),
    Row("crossq_hopper", 100_000, 3, 5000, 15, first_seed=8),
    Row("crossq_walker2d", 100_000, 3, 5000, 15, first_seed=8),
    Row("td3_halfcheetah", 100_000, 3, 5000, 8),
    Row("ddpg_halfcheetah", 100_000, 3, 5000, 7),
    Row("sac_hopper", 15_000, 3, 1000, 1.2),
    Row("droq_hopper", 15_000, 3, 1000, 3.5),
    Row("redq_hopper", 15_000, 3, 1000, 9),
    Row("sac_halfcheetah", 1_000_000, 1, 20_000, 120),
]

ALGORITHMS = ["ppo", "ddpg", "td3", "sac", "tqc", "redq", "droq"]
ENVS = ["halfcheetah", "hopper", "walker2d"]

# By source, then by frames and algorithm, in the order of ENVS. docs/scores.md links to the sources.
_PUBLISHED: dict[str, dict[tuple[int, str], list[int]]] = {
    "Zoo, v3": {
        (1_000_000, "ppo"): [5819, 2410, 3479],
        (1_000_000, "td3"): [9656, 3606, 4718],
        (1_000_000, "sac"): [9535, 2326, 3863],
        (1_000_000, "tqc"): [12090, 3754, 4381],
    },
    "CleanRL, v4": {
        (1_000_000, "ppo"): [1443, 2383, 2288],
        (1_000_000, "ddpg"): [10374, 1577, 1240],
        (1_000_000, "td3"): [9583, 3135, 4058],
        (1_000_000, "sac"): [9635, 2310, 3591],
    },
    "SimbaV2's results, v4": {(100_000, "sac"): [6156, 1104, 690], (100_000, "crossq"): [8112, 2764, 3914]},
    "SBX, v5": {(100_000, "sac"): [4196]},
}


def published(recipe: str, frames: int) -> dict[str, int]:
    algorithm, _, env = recipe.partition("_")
    return {
        source: score
        for source, scores in _PUBLISHED.items()
        for name, score in zip(ENVS, scores.get((frames, algorithm), []), strict=False)
        if name == env
    }
