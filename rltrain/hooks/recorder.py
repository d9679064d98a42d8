"""Evaluation during a run."""

import copy
import re
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rltrain.core.console import log
from rltrain.core.errors import InputError, PauseError, RLTrainError, brief_fault
from rltrain.core.seeding import separate_randomness
from rltrain.core.settings import Count, Whole, checked
from rltrain.envs import EnvFactory
from rltrain.hooks.evaluation import evaluate, film, require_filmable
from rltrain.models import Policy
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer


class Recorder(Hook):
    """Evaluates the deterministic policy every ``interval`` frames and at the end, and keeps the best one.

    It has envs and seeds of its own, and plays the same episodes each time so that scores compare. With ``video``
    it films the first of them into the run's ``videos/``.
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
    ) -> None:
        if video and not episodes:
            raise InputError("recorder.video=true films an evaluation, and recorder.episodes=0 makes none. Raise it.")
        self.video = video
        self.interval, self.episodes, self.max_steps, self.seed = interval, episodes, max_steps, seed
        self.best: dict[str, Any] = {}  # frames, return_mean, what was played, and the policy with its statistics

    def check(self, envs: EnvFactory, has_folder: bool) -> None:
        """Refuse, before anything is written, to start a run that could not be filmed."""
        if self.video and not has_folder:
            raise InputError("A Recorder with video=True needs a folder to write to.")
        if self.video:
            try:
                require_filmable(envs)
            except Exception:
                if not _fault_of_another_env(envs):  # or else it can be filmed only after training
                    raise

    def check_interval(self, envs: EnvFactory, total_frames: int) -> None:
        """Refuse to start a run whose first evaluation would end it. Call it once the training envs are open."""
        if self.episodes and 0 < self.interval < total_frames and (fault := _fault_of_another_env(envs)):
            raise InputError(
                f"{envs.id} cannot be opened for evaluation beside the training envs: {fault}. If only one can be "
                "open at a time, set recorder.interval=0 to evaluate once, when training is over."
            )

    def on_start(self, trainer: Trainer) -> None:
        if trainer.folder is not None and trainer.ranks.is_first:
            _remove_videos_after(trainer.frames, trainer.folder / "videos")

    def on_iteration_end(self, trainer: Trainer) -> None:
        if trainer.every(self.interval):
            self._evaluate(trainer)

    def on_end(self, trainer: Trainer) -> None:
        if trainer.evaluation.get("frames") != trainer.frames:
            self._evaluate(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]

    def _evaluate(self, trainer: Trainer) -> None:
        if not self.episodes:
            return
        with trainer.ranks.together():
            if trainer.ranks.is_first:
                try:
                    self._score(trainer)
                except Exception as error:
                    if isinstance(error, PauseError) or not (trainer.done and _fault_of_another_env(trainer.envs)):
                        raise
                    trainer.close_envs()
                    self._score(trainer)
        trainer.evaluation = trainer.ranks.from_first(trainer.evaluation)

    def _score(self, trainer: Trainer) -> None:
        played = self.episodes, self.max_steps
        if self.best and self.best.get("played") != played:  # a resumed run has changed them, so scores do not compare
            earlier = copy.deepcopy(trainer.policy)
            earlier.load_state_dict(self.best["policy"])
            self.best |= {"return_mean": self._play(trainer, earlier)["return_mean"], "played": played}
        result = self._play(trainer, trainer.policy)
        filmed = self._film(trainer) if self.video else {}  # before anything is kept, since a signal may cut it short
        trainer.evaluation = {"frames": trainer.frames, **result, **filmed}
        for name in result.keys() - {"returns"}:
            trainer.log(f"eval/{name}", result[name])
        if not self.best or result["return_mean"] >= self.best["return_mean"]:
            self.best = {
                "frames": trainer.frames,
                "return_mean": result["return_mean"],
                "played": played,
                "policy": copy.deepcopy(trainer.policy.state_dict()),
                "loss": copy.deepcopy(trainer.loss.state_dict()),
            }

    def _play(self, trainer: Trainer, policy: Policy) -> dict[str, Any]:
        with trainer.timers("evaluate"):
            return evaluate(
                policy,
                trainer.envs,
                self.episodes,
                self.max_steps,
                self.seed,
                eager=trainer.runtime.name == "eager",
                before_step=partial(_heed_the_run, trainer),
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
                envs = trainer.envs
                film(trainer.policy, envs, trainer.folder / name, self.max_steps, self.seed, eager, before_step)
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
    try:
        with separate_randomness(0), closing(envs.open(range(len(envs.evaluation_tasks)))) as batch:
            batch.reset(range(len(batch.frames)))  # some connect only now
    except RLTrainError:
        raise
    except Exception as error:
        return brief_fault(error)
    return None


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
