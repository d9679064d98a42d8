"""Evaluation during a run."""

import copy
import math
import re
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from rltrain.core.console import log
from rltrain.core.errors import InputError, PauseError, RLTrainError, brief_fault
from rltrain.core.origins import origin_of
from rltrain.core.scoring import MEAN_RETURN, Goal, Metric, is_measured_on_data, scoring_terms
from rltrain.core.seeding import separate_randomness
from rltrain.core.settings import Count, Whole, checked
from rltrain.datasets.validation import Validation
from rltrain.envs import EnvFactory
from rltrain.envs.held_out import errors_naming, lay_over, make_held_out, read_changes
from rltrain.envs.sources import InUseError
from rltrain.hooks import tags
from rltrain.hooks.evaluation import evaluate, film, require_filmable
from rltrain.hooks.matches import RATES, Side, against_snapshots, as_scored
from rltrain.hooks.self_play import OpponentPool
from rltrain.models import Policy
from rltrain.trainer.hook import Hook
from rltrain.trainer.metrics import Metrics
from rltrain.trainer.trainer import Trainer


class Recorder(Hook):
    """Evaluates the policy during a run and at its end, and keeps the best one.

    It has envs and seeds of its own, and plays the same episodes each time so that scores compare. If a dataset has
    held-out episodes, each evaluation also measures the loss on them, and without an env only that. In self-play it
    scores the policy against random play, and also plays earlier snapshots.

    Args:
        interval: The frames between evaluations. With 0, only the final policy is evaluated.
        episodes: The episodes of each evaluation. With 0, there is none.
        max_steps: Where an episode that has not ended is cut.
        video: Also film the first episode into the run's ``videos/``.
        seed: Chooses the episodes.
        env: Another env with the same spaces to evaluate on. Either the arguments of ``make_env`` that differ from
            the training envs', such as ``{"kwargs": {"prices": "test.csv"}}``, or what it takes as ``id``.
        metric: The logged tag that scores an evaluation, for the best checkpoint, early stopping and tuning.
        goal: Whether that score is to be high or low. A validation loss or error is always to be low.
        stochastic: Draw the actions as training does, in place of the deterministic ones.
    """

    state_key = "Recorder"

    @checked
    def __init__(
        self,
        interval: Whole = 10_000,
        episodes: Whole = 10,
        max_steps: Count = 30_000,
        video: bool = False,
        seed: Whole = 0,
        env: Any = None,
        metric: str = MEAN_RETURN,
        goal: Goal = "max",
        stochastic: bool = False,
    ) -> None:
        if video and not episodes:
            raise InputError("recorder.video=true films an evaluation, and recorder.episodes=0 makes none. Raise it.")
        self.interval, self.episodes, self.max_steps, self.seed = interval, episodes, max_steps, seed
        self.video, self.env, self.stochastic = video, read_changes(env), stochastic
        self.metric = metric
        self.goal: Goal = "min" if is_measured_on_data(metric) else goal
        # Its frames, score and return_mean, the terms it was "played" on, and the states of the policy and the loss.
        self.best: dict[str, Any] = {}
        self._unjudged: dict[str, Any] = {}  # the same of the latest evaluation, until its score is known
        self.validates = False  # known before the data are read, unlike the validation itself
        self.validation: Validation | None = None
        self._own_envs: EnvFactory | None = None
        self._info_given: set[str] = set()  # what those envs' log_info has seen so far
        # For a simulator that is shared with training: whether an evaluation is waiting for its turn, and which envs
        # have finished an episode since the last.
        self._is_due, self._has_taken_turn = False, False
        self._finished: Tensor | None = None
        self._known_tags: list[str] = []  # those that are sure to be logged
        self._logged: set[str] = set()  # tags, gathered until the metric is among them

    @property
    def scoring(self) -> Metric:
        """The metric with its goal."""
        return Metric(self.metric, self.goal)

    @property
    def terms(self) -> tuple[Any, ...]:
        """Scores compare only as long as these stay the same."""
        return scoring_terms(vars(self))

    @property
    def _computes_metric(self) -> bool:
        # Outside self-play, a hook may well log an eval/win_rate of its own.
        is_rate = self.metric in self._known_tags and self.metric.removeprefix("eval/") in RATES
        return is_rate or tags.comes_from_evaluation(self.metric)

    def check(self, envs: EnvFactory, has_folder: bool) -> None:
        """Refuse, before anything is written, a run that could not be evaluated, scored or filmed."""
        if self.video and not has_folder:
            raise InputError("A Recorder with video=True needs a folder to write to.")
        if not self.episodes:
            if self.env or self.metric != MEAN_RETURN:
                log.warning("recorder.env and recorder.metric have no effect with recorder.episodes=0.")
            return
        validated = [*tags.VALIDATION_TAGS] * self.validates
        if not envs.is_playable:
            if self.env or self.video or not validated:
                raise InputError(
                    "Without env.id, an evaluation can only measure the loss on held-out episodes. Set env.id, or else "
                    + ("remove recorder.env and recorder.video." if validated else "recorder.episodes=0.")
                )
            self._known_tags = validated
            self.check_metric(has_hooks=True)
            return
        if envs.one_instance:
            self._require_same_instance(envs)
            if tags.info_for(self.metric, None)[0]:  # looking for its key takes steps, so that waits for a turn
                return
        try:
            played = self._envs_to_play(envs)
            self._known_tags = tags.evaluation_tags(played) + tags.episode_tags(envs) + validated
            self.check_metric(has_hooks=True)
            if self.video:
                with self._naming_its_keys():
                    require_filmable(played)
        except Exception as error:
            is_a_mistake = isinstance(error, InputError) and not isinstance(error, InUseError)
            if is_a_mistake or not _fault_of_another_env(envs):  # or else it can be opened only after training
                raise

    def check_metric(self, has_hooks: bool) -> None:
        """After ``check``: with no hooks that might log it, more of the wrong metrics can be refused."""
        if self._known_tags:
            tags.refuse_if_never_logged(self.metric, self._known_tags, has_hooks)

    def check_interval(self, envs: EnvFactory, total_frames: int) -> None:
        """Refuse to start a run whose first evaluation would end it. Call it once the training envs are open."""
        played = self._own_envs or envs
        comes_early = self.episodes and 0 < self.interval < total_frames
        if comes_early and not envs.one_instance and (fault := _fault_of_another_env(played)):
            raise InputError(
                f"{played.id} cannot be opened for evaluation beside the training envs: {fault}. If only one can be "
                "open at a time, set recorder.interval=0 to evaluate once, when training is over."
            )

    def on_start(self, trainer: Trainer) -> None:
        if trainer.folder is not None and trainer.ranks.is_first:
            _remove_videos_after(trainer.frames, trainer.folder / "videos")

    def on_batch(self, trainer: Trainer, batch: TensorDict) -> None:
        if trainer.envs.one_instance:
            finished = (batch["episode_length"] > 0).any(0)
            self._finished = finished if self._finished is None else finished | self._finished

    def on_iteration_end(self, trainer: Trainer) -> None:
        is_due = trainer.every(self.interval)
        if trainer.envs.one_instance:  # or frequent evaluations would leave training only the starts of episodes
            self._is_due |= is_due
            may_cut = self._is_due and (self._finished is None or bool(self._finished.all()))
            is_due = self._is_due and trainer.ranks.from_first(may_cut)
        # A hook that computes the metric after each iteration must get to see the closing evaluation too.
        if is_due or (trainer.done and not self._computes_metric):
            self._evaluate(trainer)

    def on_end(self, trainer: Trainer) -> None:
        if trainer.evaluation.get("frames") != trainer.frames:
            self._evaluate(trainer)

    def close(self, trainer: Trainer) -> None:
        if self.validation:
            self.validation.close()

    def after_hooks(self, trainer: Trainer) -> None:
        """Score an evaluation by a metric that training or a hook logs: by its value in the coming line of the log."""
        if self._computes_metric or not self.episodes:
            return
        latest = trainer.evaluation
        waits = latest.get("frames") == trainer.frames and "score" in latest and "metric" not in latest
        if not waits and self.metric in self._logged:
            return
        values = _coming_line(trainer)
        self._logged.update(values, tags.episode_tags(trainer.envs))
        if waits:
            if trainer.updates and self.metric not in self._logged:
                refusal = tags.unknown_metric(self.metric, self._logged)
                if not trainer.done:
                    raise refusal
                log.warning(str(refusal))  # the training is done, and is worth saving all the same
            if trainer.ranks.is_first:
                self._judge(trainer, values.get(self.metric))
            trainer.evaluation = trainer.ranks.from_first(trainer.evaluation)

    def state_dict(self) -> dict[str, Any]:
        seen = {"info_given": sorted(self._info_given), "logged": sorted(self._logged)}
        return {"best": self.best, "unjudged": self._unjudged, **seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._unjudged = state["best"], state.get("unjudged", {})
        self._info_given, self._logged = set(state.get("info_given", ())), set(state.get("logged", ()))
        if self.best:
            self.best.setdefault("score", self.best["return_mean"])

    def _require_same_instance(self, envs: EnvFactory) -> None:
        reason = f"A process can hold only one {envs.id}, so the Recorder evaluates on the training instance"
        if other := sorted(self.env.keys() - {"log_info"}):
            raise InputError(
                f"{reason} and cannot apply recorder.env.{other[0]}. Remove it, and after training run: "
                f"rltrain eval RUN env.{other[0]}=..."
            )
        if self.video:
            raise InputError(
                f"{reason} and cannot film it. Remove recorder.video, and after training run: "
                "rltrain eval RUN --video FILE env.kwargs.render_mode=rgb_array"
            )

    def _naming_its_keys(self) -> AbstractContextManager[None]:
        return errors_naming("recorder.env") if self.env else nullcontext()

    def _envs_to_play(self, training: EnvFactory) -> EnvFactory:
        """The training envs' own description, unless ``env`` changes it or the metric needs more of the info."""
        if self._own_envs is not None:
            return self._own_envs
        origin = origin_of(training)
        settings = {key: value for key, value in origin.arguments.items() if key != "transforms"} if origin else {}
        with self._naming_its_keys():
            column, more_info = tags.info_for(self.metric, lay_over(settings, self.env).get("log_info"))
            if not (self.env or column):
                return training
            if origin is None:
                raise InputError("This Recorder makes envs of its own, so give the trainer the very ones of make_env.")
            envs = make_held_out(settings, [self.env, more_info], training.transforms, training.spaces)
        if column:
            tags.require_info(envs, column, self.max_steps)
            self._info_given.add(column.name)
        self._own_envs = envs
        return envs

    def _evaluate(self, trainer: Trainer) -> None:
        if not self.episodes:
            return
        with trainer.ranks.together():
            if trainer.ranks.is_first:
                if trainer.envs.one_instance:
                    self._take_turn(trainer)
                try:
                    self._record(trainer)
                except Exception as error:
                    if isinstance(error, PauseError) or not (trainer.done and _fault_of_another_env(trainer.envs)):
                        raise
                    trainer.close_envs()
                    self._record(trainer)
        if trainer.envs.one_instance:
            self._is_due, self._finished = False, None
            trainer.reopen_envs()
        trainer.evaluation = trainer.ranks.from_first(trainer.evaluation)

    def _take_turn(self, trainer: Trainer) -> None:
        if not (self._has_taken_turn or trainer.done):
            log.info(
                f"A process can hold only one {trainer.envs.id}, so evaluations use the training instance, and "
                "training then goes on from fresh episodes. Each waits until every env has finished an episode since "
                "the last. To evaluate only at the end, set recorder.interval=0."
            )
        self._has_taken_turn = True
        trainer.close_envs()

    def _record(self, trainer: Trainer) -> None:
        if self.best and self.best.get("played") != self.terms:  # a resumed run has changed them
            self._score_best_again(trainer)
        result = self._play(trainer, trainer.policy, trainer.frames) | self._play_snapshots(trainer)
        if self.validation:
            with trainer.timers("evaluate"):
                result |= self.validation()
            if is_measured_on_data(self.metric) and self.metric.removeprefix("eval/") not in result:
                raise tags.unknown_metric(self.metric, [f"eval/{name}" for name in result])
        filmed = self._film(trainer) if self.video else {}  # before anything is kept, since a signal may cut it short
        trainer.evaluation = {"frames": trainer.frames, **result, **filmed, "score": None}
        for name in result.keys() - {"returns"}:
            trainer.log(f"eval/{name}", result[name])
        self._unjudged = {  # copied now, since a hook may change the weights before the score is known
            "frames": trainer.frames,
            "return_mean": result.get("return_mean"),
            "played": self.terms,
            **copy.deepcopy({"policy": trainer.policy.state_dict(), "loss": trainer.loss.state_dict()}),
        }
        if self._computes_metric:
            self._judge(trainer, self._score_of(result))

    def _score_of(self, result: dict[str, Any]) -> float | None:
        return result.get(self.metric.removeprefix("eval/")) if self._computes_metric else None

    def _judge(self, trainer: Trainer, value: float | None) -> None:
        score, merit = value if value is not None and math.isfinite(value) else None, self.scoring.merit
        if not self.best or merit(score) >= merit(self.best["score"]):
            self.best = self._unjudged | {"score": score}
        self._unjudged = {}
        best = {"best_score": self.best["score"], "best_frames": self.best["frames"]}
        trainer.evaluation |= {"metric": self.metric, "score": score, **best}

    def _score_best_again(self, trainer: Trainer) -> None:
        earlier = copy.deepcopy(trainer.policy)
        earlier.load_state_dict(self.best["policy"])
        result = self._play(trainer, earlier, self.best["frames"])
        # A metric that playing does not give cannot be measured again, so its value stands while it is the metric.
        is_played = self._computes_metric and not is_measured_on_data(self.metric)
        stands = not is_played and tuple(self.best.get("played", ()))[2:4] == (self.metric, self.goal)
        score = self.best["score"] if stands else self._score_of(result)
        self.best |= {"return_mean": result.get("return_mean"), "score": score, "played": self.terms}

    def _play(self, trainer: Trainer, policy: Policy, frames: int) -> dict[str, Any]:
        if not trainer.envs.is_playable:
            return {}
        side = self._side(trainer, policy, frames)
        return self._play_episodes(trainer, as_scored(side), self.episodes, side.exploring_at)

    def _play_snapshots(self, trainer: Trainer) -> dict[str, float]:
        if (pool := next((hook for hook in trainer.hooks if isinstance(hook, OpponentPool)), None)) is None:
            return {}
        side = self._side(trainer, trainer.policy, trainer.frames)
        matches = list(against_snapshots(side, pool.snapshots, trainer.frames))
        # About ``episodes`` in all, and against each as many in one seat as in the other.
        results = [
            self._play_episodes(trainer, each, 2 * math.ceil(self.episodes / 2 / len(matches))) for each in matches
        ]
        names = ("return_mean", *RATES) if results else ()
        return {f"{tags.SNAPSHOTS}/{name}": fmean(result[name] for result in results) for name in names}

    def _side(self, trainer: Trainer, policy: Policy, frames: int) -> Side:
        return Side(policy, trainer.envs.spaces, frames if self.stochastic else None)

    def _play_episodes(
        self, trainer: Trainer, policy: Policy, episodes: int, exploring_at: int | None = None
    ) -> dict[str, Any]:
        with trainer.timers("evaluate"):
            envs = self._envs_to_play(trainer.envs)
            if envs is not trainer.envs:
                envs.log_info.given = self._info_given
                if "id" not in self.env:  # a key that training has seen is no slip, so an episode without it counts
                    self._info_given |= trainer.envs.log_info.given
            return evaluate(
                policy,
                envs,
                episodes,
                self.max_steps,
                self.seed,
                eager=trainer.runtime.name == "eager",
                before_step=partial(_heed_the_run, trainer),
                exploring_at=exploring_at,
            )

    def _film(self, trainer: Trainer) -> dict[str, str]:
        """The video's place in the run's folder, or nothing if it failed."""
        assert trainer.folder is not None
        name, eager = f"videos/eval-{trainer.frames:09}.mp4", trainer.runtime.name == "eager"
        run_is_well = True

        def before_step() -> None:
            nonlocal run_is_well
            run_is_well = False
            _heed_the_run(trainer)
            run_is_well = True

        try:
            with trainer.timers("evaluate"):
                envs, file = self._envs_to_play(trainer.envs), trainer.folder / name
                side = self._side(trainer, trainer.policy, trainer.frames)
                how = self.max_steps, self.seed, eager, before_step, side.exploring_at
                film(as_scored(side), envs, file, *how, self.episodes)
        except Exception as error:
            if not run_is_well:
                raise
            log.warning(
                f"There is no video of frame {trainer.frames:,}, and training goes on. {type(error).__name__}: {error}",
                exc_info=True,
            )
            return {}
        return {"video": name}


def _fault_of_another_env(envs: EnvFactory) -> str | None:
    """What goes wrong as one is opened beside the training envs, if only one can be open."""
    if not envs.is_playable:
        return None
    try:
        with separate_randomness(0), closing(envs.open(range(len(envs.evaluation_tasks)))) as batch:
            batch.reset(range(len(batch.frames)))  # some connect only now
    except InUseError as error:
        return str(error).rstrip(".")
    except RLTrainError:
        raise
    except Exception as error:
        return brief_fault(error)
    return None


def _coming_line(trainer: Trainer) -> dict[str, float]:
    """What has been logged since the last line of the log, on all ranks."""
    trainer.learner.report()
    line = Metrics()
    line.load_state_dict(copy.deepcopy(trainer.metrics.state_dict()))
    return line.pop_means(trainer.frames, trainer.ranks)


def _heed_the_run(trainer: Trainer) -> None:
    trainer.signals.pause_if_received()  # a pre-empted machine does not wait for a score
    if trainer.collector is not None and trainer.closed_collector_state is None:
        trainer.collector.check()


def _remove_videos_after(frames: int, folder: Path) -> None:
    """Those of a stretch that a resumed run trains again, and the draft of a process that was killed."""
    for file in folder.glob("*eval-*.mp4*"):
        whole = re.fullmatch(r"eval-(\d+)\.mp4", file.name)
        if file.suffix == ".draft" or (whole and int(whole[1]) > frames):
            with suppress(OSError):
                file.unlink()
