"""Which checkpoints a run keeps, and the hook that writes them."""

import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, get_args

from rltrain.core.console import log
from rltrain.core.errors import InputError, RunError
from rltrain.core.files import sync
from rltrain.distributed.ranks import ALONE, Ranks
from rltrain.hooks.recorder import Recorder
from rltrain.models.noise import Noise
from rltrain.runs.storage import DamagedCheckpointError, read_checkpoint, require_savable, verify, write_checkpoint
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer

Kind = Literal["last", "best"]

_SHORTEST_PAUSE = 30.0  # seconds between automatic checkpoints
_PAUSE_PER_SAVE = 40  # so that saving takes a fortieth of the time, or a little more while replay grows


def list_checkpoints(run: Path, kind: Kind) -> list[Path]:
    """Oldest first. They are named ``<kind>-<frames>``, with a ``+`` until an earlier one of that name is gone."""
    found = [path for path in (run / "checkpoints").glob(f"{kind}-*") if re.fullmatch(r"\w+-\d+\+*", path.name)]
    return sorted(found, key=lambda path: (frames_of(path), path.name))


def frames_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2].rstrip("+"))


def find_checkpoint(run: Path, kind: Kind, parts: tuple[str, ...] = ("policy",)) -> Path:
    """The newest one whose ``parts`` are whole."""
    damage: list[DamagedCheckpointError] = []
    for checkpoint in reversed(list_checkpoints(run, kind)):
        try:
            for part in parts:
                verify(checkpoint, part)
        except DamagedCheckpointError as error:
            damage.append(error)
            continue
        for fault in damage:
            log.warning(f"{fault} Using the older checkpoint {checkpoint.name} instead.")
        return checkpoint
    if damage:
        raise DamagedCheckpointError(f"{damage[0]} There is no older whole checkpoint. Restore it from a copy.")
    if kind == "last" and parts == ("policy",) and list_checkpoints(run, "best"):
        raise InputError(f"{run} has only a 'best' checkpoint. Pass --checkpoint best, or checkpoint=\"best\".")
    reason = "was never evaluated" if kind == "best" else "has not saved one yet"
    raise InputError(f"{run} has no '{kind}' checkpoint: the run {reason}.")


def take_resume_point(run: Path, ranks: Ranks = ALONE) -> dict[str, Any] | None:
    """This rank's newest whole state, or None if none was ever saved. Newer, damaged checkpoints are set aside."""
    whole = None
    with ranks.together():
        if ranks.is_first and (checkpoints := list_checkpoints(run, "last")):
            whole = find_checkpoint(run, "last", ("policy", *map(_training_part, range(ranks.count))))
            for damaged in checkpoints[checkpoints.index(whole) + 1 :]:
                damaged.rename(_unused(damaged.with_name(f"damaged-{damaged.name}")))
    whole = ranks.from_first(whole)
    return None if whole is None else read_checkpoint(whole, _training_part(ranks.rank), mapped="learning")


def _training_part(rank: int) -> str:
    return f"training-{rank}" if rank else "training"


class Checkpoints(Hook):
    """Saves the whole run at intervals, on a signal and at the end, and the Recorder's policy when it is the best yet.

    An ``interval`` of "auto" goes by the clock, and waits longer the longer a save takes. ``at_start`` also saves
    frame 0, for a run whose first weights do not follow from its config.
    """

    def __init__(
        self,
        interval: int | Literal["auto"],
        keep: int,
        recorder: Recorder | None,
        config: Mapping[str, Any],
        at_start: bool = False,
    ) -> None:
        self.at_start = at_start
        self.interval, self.keep, self.recorder, self.config = interval, keep, recorder, config
        self._best_frames: int | None = None

    def on_start(self, trainer: Trainer) -> None:
        assert trainer.folder is not None
        self._run, self._spaces = trainer.folder, trainer.envs.spaces.to_data()
        self._due = perf_counter() + _SHORTEST_PAUSE
        self._state_checked = False
        for kind in get_args(Kind) if trainer.ranks.is_first else ():
            for leftover in (self._run / "checkpoints").glob(f".{kind}-*"):  # of a process that was killed while saving
                shutil.rmtree(leftover, ignore_errors=True)
        if self.at_start and not trainer.frames:
            self._save(trainer)

    def on_iteration_end(self, trainer: Trainer) -> None:
        if not self._state_checked:  # now, since the first save may come only when all the training is done
            require_savable("training", trainer.state_dict())
            self._state_checked = True
        self._save_best(trainer)
        due = perf_counter() >= self._due if self.interval == "auto" else trainer.every(self.interval)
        if trainer.ranks.first_given(due and not trainer.done and not trainer.signals.received):  # else one follows
            self._save(trainer)

    def close(self, trainer: Trainer) -> None:
        if trainer.status != "running":  # after a fault in an iteration, the last good checkpoint stays the last
            self._save_best(trainer)
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        start, self._run = perf_counter(), trainer.folder or self._run  # it may have been moved
        with trainer.timers("checkpoint"):
            for name, parameter in trainer.loss.named_parameters():
                if not parameter.isfinite().all():
                    raise RunError(f"At frame {trainer.frames:,}, the weights {name} are not finite. Lower loss.lr.")
            for logged in (*self._run.glob("metrics.jsonl"), *self._run.glob("tensorboard/*")):
                with suppress(OSError):  # or a power cut would leave a gap in the curve up to this checkpoint
                    sync(logged)
            ranks, device = trainer.ranks, trainer.learner.device.type
            parts = (
                self._agent_parts(trainer, trainer.policy.state_dict(), trainer.loss.state_dict())
                if ranks.is_first
                else {}
            )
            parts[_training_part(ranks.rank)] = {"config": self.config, "device": device, **trainer.state_dict()}
            write_checkpoint(ranks.from_first(self._new_folder("last", trainer.frames)), parts, ranks)
            if ranks.is_first:  # keeps one for each frame count, the newest
                newest = {frames_of(checkpoint): checkpoint for checkpoint in list_checkpoints(self._run, "last")}
                self._prune("last", keep=list(newest.values())[-self.keep :])
        self._due = perf_counter() + max(_SHORTEST_PAUSE, _PAUSE_PER_SAVE * (perf_counter() - start))

    def _save_best(self, trainer: Trainer) -> None:
        """Also after a resume, which goes back to the best policy of its checkpoint."""
        best = self.recorder.best if self.recorder else {}
        if best and best["frames"] != self._best_frames:
            self._run = trainer.folder or self._run
            with trainer.timers("checkpoint"):
                parts = self._agent_parts(trainer, best["policy"], best.get("loss"))
                write_checkpoint(folder := self._new_folder("best", best["frames"]), parts)
                self._prune("best", keep=[folder])
            self._best_frames = best["frames"]

    def _agent_parts(self, trainer: Trainer, policy: dict[str, Any], loss: dict[str, Any] | None) -> dict[str, Any]:
        """The critics are apart from the policy, which loads without them, and from replay, which may be huge."""
        noises = [module for module in trainer.policy.modules() if isinstance(module, Noise)]
        noise = {name: getattr(each, name) for each in noises for name in each.settings}  # a hook may have set them
        return {"policy": {"spaces": self._spaces, "state": policy, "noise": noise}} | ({"loss": loss} if loss else {})

    def _new_folder(self, kind: Kind, frames: int) -> Path:
        same = [path for path in list_checkpoints(self._run, kind) if frames_of(path) == frames]
        return _unused(same[-1] if same else self._run / "checkpoints" / f"{kind}-{frames}")

    def _prune(self, kind: Kind, keep: list[Path]) -> None:
        for checkpoint in list_checkpoints(self._run, kind):
            if checkpoint not in keep:  # hidden first, so that a half-deleted one is never taken for a damaged one
                hidden = checkpoint.rename(_unused(checkpoint.with_name(f".{checkpoint.name}.old")))
                shutil.rmtree(hidden, ignore_errors=True)  # NFS keeps a file that another process is reading
        for checkpoint in keep:
            if checkpoint.name.endswith("+"):
                checkpoint.rename(checkpoint.with_name(checkpoint.name.rstrip("+")))


def _unused(path: Path) -> Path:
    """A folder cannot be replaced in one step, so a newer one takes a longer name."""
    return _unused(path.with_name(f"{path.name}+")) if path.exists() else path
