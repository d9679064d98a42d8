"""The rows of the table, in the order in which they run, and the figures that others have published."""

from dataclasses import dataclass
from statistics import mean


@dataclass(frozen=True)
class Goal:
    """A mean score, or with ``of``, a multiple of that row's."""

    value: float
    of: "Row | None" = None
    every_seed: bool = False  # the worst seed must beat the other row's best

    def reached(self, scores: list[float], others: list[float]) -> bool:
        if self.every_seed:
            return min(scores) > self.value * max(others)
        return mean(scores) >= self.value * (mean(others) if self.of else 1)

    def __str__(self) -> str:
        if self.of is None:
            return f"{self.value:,.0f}"
        multiple = f"{self.value:g} x " * (self.value != 1)
        return f"every seed above all of {multiple}SAC's" if self.every_seed else f"{multiple}SAC's"


@dataclass(frozen=True)
class Row:
    recipe: str
    frames: int
    seeds: int  # from 0 up. Recipes are tuned on seeds from 100 up
    interval: int  # frames between the points of its curve
    minutes: float  # roughly, for one seed on one core
    must: Goal | None = None
    aim: Goal | None = None

    @property
    def name(self) -> str:
        return f"{self.recipe}_{short(self.frames).lower()}"


def short(frames: int) -> str:
    return f"{frames / 1e6:g}M" if frames >= 1e6 else f"{frames / 1e3:g}k"


_SAC_CHEETAH = Row("sac_halfcheetah", 100_000, 3, 5000, 10, Goal(3800), Goal(4196))
_SAC_HOPPER = Row("sac_hopper", 15_000, 3, 1000, 1.2)
_ABOVE_SAC = Goal(1, _SAC_HOPPER, every_seed=True), Goal(2, _SAC_HOPPER)
ROWS = [
    Row("ppo_halfcheetah", 1_000_000, 5, 100_000, 3, Goal(4000), Goal(5819)),
    Row("ppo_hopper", 1_000_000, 5, 100_000, 3.5, Goal(2300), Goal(2410)),
    Row("ppo_walker2d", 1_000_000, 5, 100_000, 3.5, Goal(3000), Goal(3479)),
    _SAC_CHEETAH,
    Row("td3_halfcheetah", 100_000, 3, 5000, 8, Goal(3000), Goal(1, _SAC_CHEETAH)),
    Row("ddpg_halfcheetah", 100_000, 3, 5000, 7, Goal(3000), Goal(1, _SAC_CHEETAH)),
    _SAC_HOPPER,
    Row("droq_hopper", 15_000, 3, 1000, 3.5, *_ABOVE_SAC),
    Row("redq_hopper", 15_000, 3, 1000, 9, *_ABOVE_SAC),
    Row("sac_halfcheetah", 1_000_000, 1, 20_000, 120, Goal(9000), Goal(9635)),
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
    "SBX, v5": {(100_000, "sac"): [4196]},
}


def published(recipe: str, frames: int) -> dict[str, int]:
    algorithm, _, env = recipe.partition("_")
    return {
        source: score
        for source, figures in _PUBLISHED.items()
        for name, score in zip(ENVS, figures.get((frames, algorithm), []), strict=False)
        if name == env
    }
