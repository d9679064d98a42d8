"""Trains the recipes for several agents, and prints the rows of the manual's scores for them.

Finished runs stay in the folder, so the script goes on where it was stopped.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

from mpe2 import simple_speaker_listener_v4
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import BaseParallelWrapper
from score_data import trained

import rltrain

ROWS = {
    **{name: [f"+experiment={name}"] for name in ("mappo_spread", "vdn_spread", "masac_spread", "mappo_balance")},
    "mappo_speaker_listener": ["+experiment=mappo_speaker_listener"],
    "silenced": ["+experiment=mappo_speaker_listener", f"env.id={__file__}:Silenced"],
    "dqn_tictactoe": ["+experiment=dqn_tictactoe"],
}


class Silenced(BaseParallelWrapper):
    """The speaker says the same whatever it chooses."""

    def __init__(self) -> None:
        super().__init__(simple_speaker_listener_v4.parallel_env())

    def step(self, actions: dict[str, Any]) -> Any:
        return super().step(actions | {"speaker_0": 0})


def lost_lines(policy: Any, seat: str, game: Any) -> int:
    """How many of all the games that an opponent could play against the policy it loses."""
    obs, _, terminated, _, _ = game.last()
    if terminated:
        return int(game.rewards[seat] < 0)
    lost, mover = 0, game.agent_selection
    for action in [policy(obs, agent=seat)] if mover == seat else obs["action_mask"].nonzero()[0]:
        after = copy.copy(game)  # a deep copy of the env itself would start a new game
        vars(after).update(copy.deepcopy(vars(game)))
        after.step(action)
        lost += lost_lines(policy, seat, after)
    return lost


def of_tictactoe(run: Path) -> str:
    result, policy, game = rltrain.evaluate(run, episodes=1000), rltrain.load_policy(run), tictactoe_v3.raw_env()
    game.reset()
    lines = sum(lost_lines(policy, seat, game) for seat in game.possible_agents)
    return f"wins {result['win_rate']:.1%} and loses {result['loss_rate']:.1%} ({lines} losing lines)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"of {', '.join(ROWS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--folder", type=Path, default=Path("outputs/score_agents"))
    options = parser.parse_args()
    for row in options.rows:
        scores = []
        for seed in options.seeds:
            run, last = options.folder / f"{row}-{seed}", ["recorder.interval=0", "recorder.episodes=200"]
            summary = trained(run, [*ROWS[row], *last, f"seed={seed}"])
            scores.append(of_tictactoe(run) if row == "dqn_tictactoe" else f"{summary['score']:.1f}")
        print(f"| `{row}` | {summary['frames']:,} | {', '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
