"""Hindsight experience replay (Andrychowicz et al., 2017): sampled frames get goals that their episode did reach."""

from functools import cache
from typing import Any, Literal

import numpy as np

from rltrain.core.console import log
from rltrain.core.tree import leaves
from rltrain.envs.goals import Goals, Infos
from rltrain.models.memory import ENV_REWARD
from rltrain.replay.ring import INDEX, Columns, Ring

Strategy = Literal["future", "final", "episode"]

_FEWEST_CHECKED, _MOST_CHECKED = 256, 10_000  # frames at a time
_MOST_SPARSE_REWARDS = 10  # different values


class EpisodeBounds:
    """The first and the last frame of each frame's episode. They follow from the ring's flags, so none are saved."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._read = ring, 0
        self._bounds = np.zeros((ring.size, 2), np.int64)  # by row, for the episodes that have ended
        self._running = np.arange(ring.num_envs)  # where each env's latest episode began

    def of(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Among the frames that the ring holds."""
        self._read_on()
        ring, envs = self._ring, frames % self._ring.num_envs
        first, last = self._bounds[frames % ring.size].T
        is_running = frames >= self._running[envs]
        first = np.where(is_running, self._running[envs], first)
        return self._held(first), np.where(is_running, ring.added - ring.num_envs + envs, last)

    def _held(self, frames: Any) -> Any:
        oldest = self._ring.oldest
        return np.maximum(frames, oldest + (frames - oldest) % self._ring.num_envs)

    def _read_on(self) -> None:
        ring, step = self._ring, self._ring.num_envs
        frames = np.arange(max(self._read, ring.oldest), ring.added - step)  # the newest may yet be cut
        self._read = ring.added - step
        for last in frames[ring.take(("terminated",), frames) | ring.take(("truncated",), frames)].tolist():
            first, self._running[last % step] = self._running[last % step], last + step
            self._bounds[np.arange(self._held(first), last + 1, step) % ring.size] = first, last


class Hindsight:
    """Relabels raw samples: their goals, rewards and terminations. The stored frames stay as they were."""

    def __init__(
        self,
        ring: Ring,
        goals: Goals,
        generator: np.random.Generator,
        *,
        strategy: Strategy = "future",
        relabel_share: float = 0.8,
        success_ends_episode: bool | None = None,
    ) -> None:
        self.strategy, self.relabel_share, self.goals = strategy, relabel_share, goals
        self._ring, self._generator, self._episodes = ring, generator, EpisodeBounds(ring)
        self._told, self._warn = success_ends_episode, cache(log.warning)
        self.checked = 0  # the frames up to here have been compared with the env's functions
        if goals.has_terminations and success_ends_episode is not None:
            log.warning(f"replay_buffer.success_ends_episode has no effect: {goals.id} has compute_terminated.")

    def relabel(self, sample: Columns, steps: int = 1, burn_in: int = 0) -> None:
        """The sample is ``[step, sequence]``. In a sequence, the frames of one episode all get the same goal."""
        self._check()
        index, stride = sample[INDEX].reshape(steps, -1), self._ring.num_envs
        chance, place = self._generator.random((2, index.shape[1]))
        rows = np.flatnonzero(np.tile(chance < self.relabel_share, steps))
        frames, sequence = sample[INDEX][rows], rows % index.shape[1]
        first, last = self._episodes.of(frames)
        if self.strategy != "episode":
            first = last if self.strategy == "final" else index[burn_in, sequence].clip(first, last)
        reached = first + stride * (place[sequence] * ((last - first) // stride + 1)).astype(np.int64)
        goal = self._achieved(reached)
        if len(rows):
            self._write_outcomes(sample, rows, frames, goal)
            sample["obs", *self.goals.desired][rows] = sample["next_obs", *self.goals.desired][rows] = goal

    def state_dict(self) -> dict[str, Any]:
        return {"checked": self.checked, "endings": self.goals.endings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.checked, self.goals.endings = state["checked"], list(state["endings"])
        self._episodes = EpisodeBounds(self._ring)

    def _write_outcomes(self, sample: Columns, rows: np.ndarray, frames: np.ndarray, goal: np.ndarray) -> None:
        ring, later = self._ring, np.arange(self._ring.n_step)
        is_taken = later < (sample["steps",][rows, None] if ring.n_step > 1 else np.ones((len(rows), 1)))
        rewards, ends = np.zeros(is_taken.shape), np.zeros(is_taken.shape, bool)
        chains = frames[:, None] + ring.num_envs * later
        rewards[is_taken], ends[is_taken] = self._outcomes(chains[is_taken], goal.repeat(is_taken.sum(1), 0))
        terminated = ends.any(1)
        if ENV_REWARD in ring.schema:
            sample[ENV_REWARD,][rows] = rewards[:, 0]
        sample["reward",][rows] = rewards if ring.n_step > 1 else rewards[:, 0]
        if ring.n_step > 1:  # reaching the new goal may end the sum sooner
            taken = sample["steps",][rows] = np.where(terminated, ends.argmax(1) + 1, is_taken.sum(1))
            for path, field in leaves(ring.schema):
                if field.step == "last":
                    sample[path][rows] = ring.take(path, frames + ring.num_envs * (taken - 1))
                elif field.step == "sum":
                    row, step = np.nonzero(later >= taken[:, None])
                    sample[path][rows[row], step] = 0
        sample["truncated",][rows] |= sample["terminated",][rows] & ~terminated
        sample["terminated",][rows] = terminated

    def _outcomes(self, frames: np.ndarray, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reward of each frame for this goal, and whether it terminates."""
        ends, had_ended = self._ends(frames, goal), self._ring.take(("terminated",), frames)
        if len(ended := frames[had_ended]):  # a failure, unlike a success, ends the episode whatever the goal is
            ends[had_ended] |= ~self._ends(ended, self._desired("obs", ended))
        return self.goals.rewards(self._achieved(frames), goal, self._infos(frames)), ends

    def _ends(self, frames: np.ndarray, goal: np.ndarray) -> np.ndarray:
        if self.goals.has_terminations:
            return self.goals.terminations(self._achieved(frames), goal, self._infos(frames))
        if self.goals.success_has_ended if self._told is None else self._told:
            return self.goals.successes(self._achieved(frames), goal, self._infos(frames))
        return np.zeros(len(frames), bool)

    def _check(self) -> None:
        """Compare what the env's functions say of its own goals with what it did."""
        ring, goals = self._ring, self.goals
        if self.checked and ring.added - self.checked < _FEWEST_CHECKED:
            return
        frames = np.arange(max(self.checked, ring.oldest, ring.added - _MOST_CHECKED), ring.added)
        self.checked, paid = ring.added, ring.take(("reward",), frames)
        achieved, infos = self._achieved(frames), self._infos(frames)
        # An env that sets a new goal may do so before it observes, or after.
        before, after = (goals.rewards(achieved, self._desired(key, frames), infos) for key in ("obs", "next_obs"))
        if (~np.isclose(before, paid, atol=1e-4) & ~np.isclose(after, paid, atol=1e-4)).sum() > 1:  # one is rounding
            self._warn(
                f"The stored rewards are not those of {goals.id}'s compute_reward, so relabelled frames get rewards of "
                "another kind. Change rewards inside compute_reward or by a transform, not by a wrapper, a frame skip "
                "or a hook."
            )
        if not goals.has_terminations:
            terminated = ring.take(("terminated",), frames)
            self._count_successes(terminated[goals.successes(achieved, self._desired("obs", frames), infos)])
            if terminated.any() and not infos and len(np.unique(paid)) > _MOST_SPARSE_REWARDS:
                self._warn(
                    f"{goals.id} has a dense reward and its episodes terminate, so hindsight cannot tell where another "
                    "goal would end them. Give it compute_terminated(achieved, desired, info)."
                )

    def _count_successes(self, terminated: np.ndarray) -> None:
        goals, before = self.goals, self.goals.success_has_ended
        goals.endings = (goals.endings + np.bincount(terminated, minlength=2)).tolist()
        seen = f"success {'ends' if goals.success_has_ended else 'does not end'} the episodes of {goals.id}"
        if self._told is None and before != goals.success_has_ended:
            log.info(f"Hindsight finds that {seen}, and follows that. replay_buffer.success_ends_episode can say so.")
        elif len(terminated) and self._told not in (None, goals.success_has_ended):
            self._warn(f"replay_buffer.success_ends_episode={str(self._told).lower()}, but {seen}.")

    def _achieved(self, frames: np.ndarray) -> np.ndarray:
        return self._ring.take(("next_obs", *self.goals.achieved), frames)

    def _desired(self, key: str, frames: np.ndarray) -> np.ndarray:
        return self._ring.take((key, *self.goals.desired), frames)

    def _infos(self, frames: np.ndarray) -> Infos:
        return {name: self._ring.take((name,), frames) for name in self.goals.info_fields if name in self._ring.schema}
