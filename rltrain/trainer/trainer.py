"""The one loop that serves every algorithm."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import numpy as np
from tensordict import TensorDict
from torch import nn

from rltrain.collectors import Collector
from rltrain.collectors.collector import frames_of_policy
from rltrain.collectors.sync import SyncCollector
from rltrain.core.changes import Changes
from rltrain.core.console import log
from rltrain.core.errors import InputError, Interrupted, PauseError, RunError, brief_fault
from rltrain.core.files import FollowedFolder
from rltrain.core.isolation import HOOKS, standard_switches
from rltrain.core.scoring import score_of_evaluation
from rltrain.core.seeding import global_random_state, separate_randomness, set_global_random_state
from rltrain.core.settings import Count, check_value
from rltrain.core.signals import StopSignals
from rltrain.datasets.loading import as_rollout
from rltrain.datasets.survey import Survey
from rltrain.envs import EnvFactory
from rltrain.envs.journal import Answer, Request
from rltrain.models import Policy
from rltrain.replay import Sampler
from rltrain.replay.ring import fix_columns
from rltrain.trainer.agent import Agent, live_agent
from rltrain.trainer.averaging import WeightAverage
from rltrain.trainer.hook import Hook
from rltrain.trainer.learner import Learner
from rltrain.trainer.metrics import EpisodeMetrics, Timers
from rltrain.trainer.modes import keeps_statistics, move_statistics


class Trainer:
    """Collects, learns and runs hooks until ``total_frames``. Made by ``make_trainer``.

    A hook may read ``frames``, ``total_frames``, the ``loss`` with its networks and settings, the ``policy`` module
    and the Recorder's latest ``evaluation``, and reach the training envs through ``envs``. Without a collector, the
    sampler's frames are all that there is to learn from, and ``frames`` counts the iterations, of one update each.
    """

    def __init__(
        self,
        collector: Collector | None,
        learning: Learner,
        hooks: Sequence[Hook],
        total_frames: int,
        folder: Path | None,
        envs: EnvFactory | None = None,
        data: Survey | None = None,
        average_last: float = 0.0,
    ) -> None:
        self._data, self.unit = data, "update" if collector is None else "frame"  # what ``frames`` counts
        self.collector, self.learner, self.hooks = collector, learning, list(hooks)
        self.loss, self.sampler, self.runtime = self.learner.loss, self.learner.sampler, self.learner.runtime
        self.metrics, self.ranks = self.learner.metrics, self.learner.ranks
        self.total_frames, self._folder, self.average = total_frames, folder, WeightAverage(average_last)
        self._followed: FollowedFolder | None = None
        if collector is None:
            assert envs is not None
            self.envs, self.policy = envs, Policy(self.learner.transforms, self.loss.actor)
        else:
            self.envs, self.policy = collector.envs, collector.policy
            self.learner.before_update = collector.check  # a worker's fault need not wait for a long run of updates
        self._transforms = self.policy.transforms  # asking a module for a part shows in the time of a frame
        self._episodes = EpisodeMetrics(self.metrics, self.envs.tasks, self.envs.specs.team)
        self.frames = self._frames_before = 0
        self.timers, self.signals = Timers(), StopSignals()
        self.evaluation: dict[str, Any] = {}  # the Recorder's latest: frames, return_mean, returns, score and more
        self.signs: list[str] = []  # of failed learning, once the run has finished
        # "trained": the last update is done, but a hook's on_end failed.
        self.status: Literal["running", "paused", "trained", "finished"] = "running"
        self.stopped_by: str | None = None  # "hook" or the key of a limit, if the run ends before total_frames
        self.closed_collector_state: dict[str, Any] | None = None
        self.around_training: Callable[[Trainer], AbstractContextManager[None]] = lambda _: nullcontext()
        self._begun = self._has_run = False
        self._lend: Callable[[], TensorDict] | None = None  # in place of ``collect``, while the hooks stay the same
        self._hooks_at_start: list[Hook] = []
        self._left_off: dict[str, Any] | None = None  # what another ``train`` needs, beside the parts that stay open
        self._iteration_end_owed = False  # a signal cut this iteration's evaluation short
        self.changes = Changes({"loss": self.loss, "transforms": self._transforms, "learning": self.learning})

    @property
    def learning(self) -> Sampler:
        """The sampler that holds ``batch_size``, and ``epochs`` or ``updates_per_frame``, by its saved name."""
        return self.sampler.layers[-1]

    @cached_property
    def agent(self) -> Agent:
        """The policy with its present weights, for raw observations. Asking it never changes what the run learns."""
        return live_agent(self)

    @property
    def folder(self) -> Path | None:
        """Where it is now, since it may be moved while the run trains."""
        return self._followed.path() if self._followed else self._folder

    @property
    def updates(self) -> int:
        """How many gradient updates have been made."""
        return self.learner.updates

    @property
    def total_updates(self) -> int | None:
        """Another name for ``total_frames`` in a run without a collector, and otherwise None."""
        return self.total_frames if self.collector is None else None

    @total_updates.setter
    def total_updates(self, count: int) -> None:
        if self.collector is not None:
            raise InputError("This trainer has a collector, so it ends at trainer.total_frames.")
        self.total_frames = count

    @property
    def rank(self) -> int:
        """Which of torchrun's processes this is. Without it, 0."""
        return self.ranks.rank

    @property
    def done(self) -> bool:
        """Whether this iteration is the last."""
        return self.stopped_by is not None or self.frames >= self.total_frames

    def log(self, tag: str, value: SupportsFloat) -> None:
        """Send a value to every logger. Values of one tag are averaged until the next line of the log."""
        self.metrics.add(tag, value)

    def every(self, interval: int) -> bool:
        """Whether this iteration reached a multiple of ``interval`` frames. Never, for 0."""
        return interval > 0 and self.frames // interval > self._frames_before // interval

    def stop(self) -> None:
        """Finish after this iteration, with the closing evaluation and checkpoint."""
        self.stopped_by = "hook"

    def reset_networks(self, *networks: nn.Module | nn.Parameter) -> None:
        """Give these parts of ``loss`` fresh weights, copy those to their targets, and clear their optimiser state.

        Each may be a whole network, one of its layers or a single parameter. Frozen layers are kept.
        """
        if not self.learner.reset_networks(networks).isdisjoint(self.loss.actor.parameters()):
            self.average.restart()  # the mean of unrelated weights is no policy

    def add_episodes(self, episodes: Any) -> None:
        """Add episodes in the env's own units to replay, in any form that a ``Dataset`` takes.

        They count as no frames, and are overwritten in their turn like any others.
        """
        if self.loss.on_policy:
            raise InputError(
                f"{self.loss.title} learns from fresh rollouts only, so it has no replay to add episodes to."
            )
        schema = frames_of_policy(self.envs, self.policy)
        rollout, every_env = as_rollout(episodes, self.envs, self.loss, schema), range(self.envs.num_envs)
        self.sampler.end_episodes(every_env)
        self.sampler.add(rollout)
        self.sampler.end_episodes(every_env)

    def require_same_data(self, saved: Mapping[str, Any]) -> None:
        """Refuse a ``state_dict`` of a run on other episodes than those of this one's dataset."""
        if self._data is not None and saved.get("dataset") != self._data.digest:
            raise InputError(
                f"The episodes of {self._data.name} are not those that the run was trained on. Restore them, "
                "or start a new run on the new data with trainer.init_from."
            )

    def agree_on_stopping(self) -> None:
        """One rank's reason holds for all."""
        self.stopped_by = self.ranks.first_given(self.stopped_by)

    def train(self, saved: dict[str, Any] | None = None) -> dict[str, Any]:
        """Run to ``total_frames`` and return the summary.

        Call it again to go on after Ctrl-C, or after raising ``total_frames``. A ``saved`` state is continued from,
        and emptied to free its files.
        """
        if self.status == "finished" and not self._can_go_on():
            log.warning(f"The run finished at {self.unit} {self.frames:,}. To go on, raise trainer.total_{self.unit}s.")
            return self.summary()
        with self.running(saved):
            while not self.done:
                self.step()
        return self.summary()

    @contextmanager
    def running(self, saved: dict[str, Any] | None = None) -> Iterator[None]:
        """The block in which to call ``step``. Leaving it finishes the run, as ``stop`` does."""
        self.total_frames = check_value(self.total_frames, Count, "trainer.total_frames")
        if self._has_run:
            self._require_continuable()
        elif self.folder is not None and not saved:
            require_no_checkpoints(self.folder)
        with self.around_training(self):
            with self._session(saved):
                try:
                    self._begin()
                    yield
                    self._finish()
                except PauseError as pause:
                    self.status, (received,) = "paused", pause.args
                self._remember_place()
            if self.collector is not None:
                self.envs.connect(self._reach_closed_envs)
            if self.status == "paused":
                raise Interrupted(received, f"Stopped by {received.name} at {self.unit} {self.frames:,}.")

    @contextmanager
    def _session(self, saved: dict[str, Any] | None) -> Iterator[None]:
        """Opens everything, in the state to go on from, and closes it."""
        self.signals.received = None
        with self.signals.handled(), standard_switches(), ExitStack() as cleanup:
            cleanup.callback(self.close)
            if self.folder is not None:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._followed = FollowedFolder(self.folder)
            left_off, self._left_off, self._has_run = self._left_off, None, True
            if left_off:
                cleanup.callback(set_global_random_state, global_random_state())  # or the caller would draw the same
                left_off |= self._reopen(left_off)
            if self.collector is not None:  # two trainers may have been made from the same envs
                self.envs.connect(self.collector.reach_envs)
            if saved:
                self._load_position(saved)
            for hook in self.hooks:
                _call(hook.on_start, self)
                cleanup.callback(_call, hook.close, self)
            if saved:  # only now, so that nothing that a hook sets up at the start replaces what was saved
                self._load_parts(saved)
                saved.clear()
            elif left_off:
                self._load_parts(left_off)
            yield

    def step(self) -> None:
        """One iteration: a rollout, the updates, and the hooks."""
        if self.done or not self._begun:
            raise InputError("Call trainer.step() inside 'with trainer.running():', and only until trainer.done.")
        if received := self.ranks.first_given(self.signals.received):
            raise PauseError(received)
        self.average.take_back(self.loss.actor)
        self.learner.schedules.advance(self.frames, self.total_frames)  # before acting, whose noise may have one
        if self.collector is None:
            self._frames_before, self.frames, rollout = self.frames, self.frames + 1, None
        else:
            rollout = self._collect(self.collector)
        with self.timers("update"):
            try:
                own_frames = 1 if rollout is None else self._add(rollout)
                if self.loss.on_policy and not keeps_statistics(self.policy):
                    rollout = None  # which frees its images before the epochs
                self.learner.learn(own_frames, self._frames_before / self.total_frames)
                if rollout is not None:
                    self._move_statistics(rollout)
                if self.updates:
                    self.average.advance(self.loss.actor, self.frames, self.total_frames, self.every)
                if self.collector is not None:
                    self.collector.publish_policy()
            except RunError as error:
                raise RunError(
                    f"At {self.unit} {self.frames:,}{f' of {self.envs.id}' * self.envs.is_playable}: {error}"
                ) from error
        self._end_iteration()

    def close(self) -> None:
        """Release the envs, workers and replay. ``train`` does so itself."""
        self._begun = False
        with ExitStack() as cleanup:
            if self.collector is not None:
                cleanup.callback(self.collector.close)
            self.runtime.release_graphs()
            self.sampler.close()

    def close_envs(self) -> None:
        """After the last rollout, make room for another env. A checkpoint still holds their episodes."""
        if self.collector is not None and self.closed_collector_state is None:
            self.closed_collector_state = copy.deepcopy(self.collector.state_dict())
            self.collector.close()

    def reopen_envs(self) -> None:
        """Go on after ``close_envs``, with fresh episodes where they cannot be restored. All ranks must call it."""
        state, self.closed_collector_state, fresh = self.closed_collector_state, None, {}
        if self.collector is not None and state is not None:
            self.collector.reopen()
            fresh = self.collector.load_state_dict(state)
        self._end_episodes(fresh)

    def summary(self) -> dict[str, Any]:
        """The counts, the speed and the latest score, as ``summary.json`` holds them."""
        seconds = self.timers.seconds["collect"] + self.timers.seconds["update"]
        return {
            "frames": self.frames,
            "updates": self.updates,
            "train_seconds": seconds,
            "fps": self.frames / seconds if seconds else 0.0,
            "runtime": self.runtime.name,
            "stopped_by": (self.stopped_by or "total_frames") if self.status == "finished" else None,
            "eval_return_mean": self.evaluation.get("return_mean"),
            "eval_return_std": self.evaluation.get("return_std"),
            "metric": self.evaluation.get("metric"),
            "score": score_of_evaluation(self.evaluation),
            "best_score": self.evaluation.get("best_score"),
            "best_frames": self.evaluation.get("best_frames"),
            **({} if self._data is None else {"dataset": self._data.digest}),
            **({"signs": self.signs} if self.signs and self.status == "finished" else {}),
        }

    def _can_go_on(self) -> bool:
        left_off = self._left_off or {}
        was_stopped = self.stopped_by is not None and self.total_frames == left_off.get("total_frames")
        return self.frames < self.total_frames and not was_stopped

    def _remember_place(self) -> None:
        """The envs and hooks are about to be closed."""
        self._left_off = {"total_frames": self.total_frames, "finished": self.status == "finished"}
        try:
            self._left_off |= copy.deepcopy(self._passing_state())
        except Exception as error:  # which matters only if the run is to go on
            self._left_off["obstacle"] = f"its state could not be kept: {brief_fault(error)}"

    def _reach_closed_envs(self, requests: list[Request]) -> list[Answer]:
        """Between two calls of ``train``: opens the envs where they were, and keeps what the requests change."""
        self._require_continuable()
        assert self.collector is not None
        assert self._left_off is not None
        with standard_switches(), separate_randomness(0), closing(self.collector):
            self.collector.reopen()
            self._end_episodes(self.collector.load_state_dict(copy.deepcopy(self._left_off["collector"])))
            answers = self.collector.reach_envs(requests)
            self._left_off["collector"] = copy.deepcopy(self.collector.state_dict())
        return answers

    def _require_continuable(self) -> None:
        advice = f" Continue with rltrain.resume({str(self.folder)!r})." if self.folder else " Make a new one."
        obstacle = self._left_off.get("obstacle") if self._left_off else "it stopped in the middle of an iteration"
        if self.folder and any(frames > self.frames for frames in _checkpointed_frames(self.folder)):
            obstacle = "its folder has been trained further since"
        try:
            self.sampler.state_dict()
        except InputError:
            obstacle = "the files of its replay buffer were freed as it ended"
        if obstacle:
            raise InputError(f"This trainer cannot go on: {obstacle}.{advice}")

    def _reopen(self, left_off: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the learner's state as it is now, since what hooks set up at the start must not replace it."""
        if self.total_frames != left_off["total_frames"]:
            self.stopped_by = None
        self.status, self.closed_collector_state = "running", None
        if self.collector is not None:
            self.collector.reopen()
        return copy.deepcopy({"hyperparameters": self.changes.state_dict(), "learner": self.learner.state_dict()})

    def _begin(self) -> None:
        self._begun, self._lend, self._hooks_at_start = True, self._find_lender(), list(self.hooks)
        if self.collector is not None and self.ranks.count == 1:  # several may only pause together
            self.collector.while_waiting = self.signals.pause_if_received
        self.agree_on_stopping()
        if self._iteration_end_owed:
            self._end_iteration()

    def _find_lender(self) -> Callable[[], TensorDict] | None:
        """One rollout's memory serves every iteration if only rltrain's code sees it, which keeps nothing of it."""
        if not isinstance(self.collector, SyncCollector) or self.loss.on_policy:
            return None
        methods: list[Any] = [self.collector.collect]
        for layer in self.sampler.layers:  # replay's sampler holds the rollout until its ``plan`` is called
            methods += [layer.add, layer.plan, getattr(getattr(layer, "buffer", layer), "add", None)]
        methods += [hook.on_batch for hook in self.hooks] + [transform.update for transform in self._transforms]
        is_unseen = all(_is_rltrains(getattr(method, "__module__", None)) for method in methods)
        return self.collector.lend if is_unseen else None

    def _finish(self) -> None:
        if self.status == "finished":
            return
        if not self.done:
            self.stop()
        try:
            for hook in self.hooks:
                with self.ranks.together():  # since a checkpoint follows even a fault
                    _call(hook.on_end, self)
        except Exception:
            self.status = "trained"
            raise
        self.status = "finished"

    def _collect(self, collector: Collector) -> TensorDict:
        lend = self._lend if self.hooks == self._hooks_at_start else None
        with self.timers("collect"):
            rollout = lend() if lend else collector.collect()
        if lend and not rollout.is_locked and rollout["reward"].is_cpu:
            fix_columns(rollout)
        self._frames_before, self.frames = self.frames, self.frames + rollout.batch_size.numel() * self.ranks.count
        if self.ranks.first_given(collector.restarted_envs):
            self._end_episodes(collector.restarted_envs)
        self._episodes.add(rollout)
        for tag, value in (collector.metrics() | self.loss.actor.exploration_metrics(self.frames)).items():
            self.log(tag, value)
        for hook in self.hooks:
            _call(hook.on_batch, self, rollout)
        return rollout

    def _add(self, rollout: TensorDict) -> int:
        """Give the rollout to the sampler, and return how many of its frames call for updates."""
        assert self.collector is not None
        random_frames = min(self.frames, self.collector.init_random_frames) - self._frames_before  # of all ranks
        own_frames = (self.frames - self._frames_before - max(0, random_frames)) // self.ranks.count
        # An on-policy loss must see observations normalised as they were when it acted. But the first rollout had no
        # statistics, and a critic that is fitted to raw values stays far off long after they are normalised.
        if self._frames_before == 0:
            self._transforms.update(rollout, self.learner.device, self.ranks)
        self.sampler.add(rollout)
        return 0 if self.loss.on_policy and random_frames > 0 else own_frames  # those actions are not the policy's

    def _move_statistics(self, rollout: TensorDict) -> None:
        if self._frames_before > 0:
            self._transforms.update(rollout, self.learner.device, self.ranks)
        if self.loss.on_policy:
            move_statistics(self.policy, rollout)

    def _end_episodes(self, envs: Collection[int]) -> None:
        self.sampler.end_episodes(envs)
        width = self.envs.num_envs  # the transforms' statistics cover the envs of all ranks
        everyones = enumerate(self.ranks.gather(np.fromiter(envs, np.int64)))
        if ended := np.concatenate([rank * width + own for rank, own in everyones]).tolist():
            self._transforms.end_episodes(ended)

    def _end_iteration(self) -> None:
        self._iteration_end_owed = False
        try:
            for hook in self.hooks:
                _call(hook.on_iteration_end, self)
        except PauseError:  # from the Recorder, which is the first hook
            self._iteration_end_owed = True
            raise

    def state_dict(self) -> dict[str, Any]:
        """The whole run, between two iterations. Tensors are views of the live ones."""
        return {
            "frames": self.frames,
            "frames_before": self._frames_before,
            "total_frames": self.total_frames,
            "finished": self.status == "finished",
            "stop_requested": self.stopped_by == "hook",
            "iteration_end_owed": self._iteration_end_owed,
            "evaluation": self.evaluation,
            "seconds": dict(self.timers.seconds),
            "metrics": self.metrics.state_dict(),
            "hyperparameters": self.changes.state_dict(),
            "learner": self.learner.state_dict(),
            "learning": self.sampler.state_dict(),
            "average": self.average.state_dict(),
            **({} if self._data is None else {"dataset": self._data.digest}),
            **self._passing_state(),
        }

    def _passing_state(self) -> dict[str, Any]:
        """What is lost or disturbed between two calls of ``train``."""
        return {
            "collector": self.closed_collector_state or (self.collector and self.collector.state_dict()),
            "hooks": {name: _call(hook.state_dict) for name, hook in self._named_hooks().items()},
            "random": global_random_state(),
        }

    def _load_position(self, state: Mapping[str, Any]) -> None:
        self.require_same_data(state)
        self.frames, self._frames_before = state["frames"], state["frames_before"]
        self.evaluation, self._iteration_end_owed = state["evaluation"], state["iteration_end_owed"]
        if state["stop_requested"] and self.total_frames == state["total_frames"]:
            self.stop()
        self.timers.seconds.update(state["seconds"])
        self.metrics.load_state_dict(state["metrics"])
        if "average" in state:
            self.average.load_state_dict(state["average"])

    def _load_parts(self, state: Mapping[str, Any]) -> None:
        unclaimed = [f"the setting {name}" for name in self.changes.load_state_dict(state["hyperparameters"])]
        unclaimed += [f"the optimiser of '{name}'" for name in self.learner.load_state_dict(state["learner"])]
        if "learning" in state:  # or else it has stayed open
            self.sampler.load_state_dict(state["learning"])
        fresh_envs = {} if self.collector is None else self.collector.load_state_dict(state["collector"])
        self._end_episodes(fresh_envs)
        hooks = self._named_hooks()
        for name in (name for name in hooks if name in state["hooks"]):
            _call(hooks[name].load_state_dict, state["hooks"][name])
        unclaimed += [f"the hook {name}" for name, saved in state["hooks"].items() if saved and name not in hooks]
        if unclaimed:
            log.warning(
                f"Nothing in this run claims this saved state, so it is left out: {', '.join(unclaimed)}. "
                "If you have renamed one, give it back its name. A hook keeps its old name as its state_key."
            )
        self.agree_on_stopping()
        if state["finished"] and self.done:  # only now, since a limit that stopped it may hold still
            self.status = "finished"
        set_global_random_state(state["random"])  # last, since replaying an episode may draw from them
        if self.collector is not None:
            _report_envs(fresh_envs, self.envs.num_envs)

    def _named_hooks(self) -> dict[str, Hook]:
        """By kind rather than by place, since the progress bar comes and goes."""
        seen, named = Counter[str](), {}
        for hook in self.hooks:
            kind = vars(type(hook)).get("state_key") or type(hook).__name__
            named[f"{kind}-{seen[kind]}"] = hook
            seen[kind] += 1
        return named


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    """A hook's method. Only the user's are isolated, since rltrain's run on every frame and need not pay for it."""
    if _is_rltrains(getattr(method, "__module__", None)):
        return method(*arguments)
    with HOOKS:
        return method(*arguments)


@cache
def _is_rltrains(module: str | None) -> bool:
    return str(module).startswith("rltrain.")


def _checkpointed_frames(folder: Path) -> list[int]:
    names = (re.fullmatch(r"last-(\d+)\+*", path.name) for path in folder.glob("checkpoints/last-*"))
    return [int(name[1]) for name in names if name]


def require_no_checkpoints(folder: Path) -> None:
    """Beside another run's, a new run's own would be pruned first and never loaded."""
    if _checkpointed_frames(folder):
        raise InputError(f"{folder} holds the checkpoints of another run. Choose another folder.")


def _report_envs(fresh: Mapping[int, str], num_envs: int) -> None:
    if len(fresh) < num_envs:
        log.info(f"Restored {num_envs - len(fresh)} of {num_envs} envs in mid-episode.")
    for reason, count in Counter(fresh.values()).items():
        envs = ", ".join(str(env) for env in fresh if fresh[env] == reason)
        who = f"{count:,} envs start" if count > 16 else f"Envs {envs} start" if count > 1 else f"Env {envs} starts"
        log.warning(f"{who} a fresh episode, so the run differs from an undisturbed one: {reason}.")
