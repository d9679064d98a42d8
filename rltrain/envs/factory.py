"""The description of a batch of envs, from which collectors and evaluations each open their own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDict

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.frames import FrameField, declared_fields, frame_schema, with_fields, zero_frames
from rltrain.core.isolation import ENVS, standard_switches
from rltrain.core.origins import remembered
from rltrain.core.seeding import derive_seed, make_generator, separate_randomness
from rltrain.core.settings import Count, Positive, checked
from rltrain.envs.assembly import Assembly
from rltrain.envs.backends import Backend
from rltrain.envs.batch import EnvBatch, EnvLoop
from rltrain.envs.info import LoggedInfo, Tally
from rltrain.envs.loading import EnvLoader
from rltrain.envs.masks import MASK_METHOD
from rltrain.envs.pool import EnvPool
from rltrain.envs.preprocessing import PreprocessedSpaces, with_pixel_defaults
from rltrain.envs.random_play import play_randomly
from rltrain.envs.reach import ReachableEnvs
from rltrain.envs.relay import Relay
from rltrain.envs.repairs import require_reset_options
from rltrain.envs.sources import EnvObject, EnvSource, require_distinct
from rltrain.envs.tasks import Task, read_tasks, require_same_spaces
from rltrain.envs.vector import OneRow, RowSimulator, VectorBatch, autoreset_mode, can_stay_dense
from rltrain.envs.wrappers import WrapperEntry, warn_of_normalisers
from rltrain.transforms import Transform, Transforms


class EnvFactory(ReachableEnvs):
    """What ``make_env`` returns, and a hook finds as ``trainer.envs``: it opens envs, and reaches the training ones.

    It can be sent to other processes. Env ``i`` of the batch plays task ``i % len(tasks)``.
    """

    def __init__(
        self,
        tasks: list[Task],
        loader: EnvLoader,
        assembly: Assembly,
        transforms: Transforms,
        action_limit: float | None,
        log_info: LoggedInfo,
    ) -> None:
        self.log_info = log_info
        self._tasks, self._loader, self._assembly, self.transforms = tasks, loader, assembly, transforms
        self._kind: Literal["single", "pool", "vector", "vector copies"] = "single"
        self.num_envs = max(loader.num_envs, len(tasks))
        self.batches = 1  # how many like this the run steps side by side: one for each rank
        self._info_fields: dict[str, FrameField] = {}  # the envs' own frame fields, which each step's info fills in
        with ENVS:
            spaces = [
                assembly.read_spaces(self._probe(task), task.name, action_limit, self._info_fields) for task in tasks
            ]
        if not torch.cuda.is_initialized():  # CUDA would start from the seed that was given last, which may be an env's
            torch.cuda.manual_seed_all(torch.initial_seed())
        require_same_spaces(tasks, spaces)
        sources = [self._task(index).source for index in range(self.num_envs if self._kind == "single" else 1)]
        require_distinct(self.id, [each.instance for each in sources if isinstance(each, EnvSource) and not each.maker])
        self.spaces: PreprocessedSpaces = spaces[0]  # with ``spaces.specs``, what rollouts and replay hold
        self.specs = transforms.setup(self.spaces.specs)  # what the networks see, after the transforms
        logged = {"episode_info": FrameField((len(log_info),), torch.float64, step=None)} if log_info else {}
        self.schema = with_fields({**frame_schema(self.spaces.specs), **logged}, self._info_fields, self.id)

    @property
    def id(self) -> str:
        """The envs' name, for messages. That of an object is its registered id or its class's name."""
        return ", ".join(dict.fromkeys(task.id for task in self._tasks))

    @property
    def frames_per_step(self) -> int:
        """The frames in one step of every env, over all ranks."""
        return self.num_envs * self.batches

    @property
    def sets_own_size(self) -> bool:
        """Whether ``num_envs`` follows from the tasks or from a vector env, and not from the setting."""
        return self.num_envs != self._loader.num_envs

    @property
    def tasks(self) -> list[str]:
        """The task of each training env."""
        return [self._task(index).name for index in range(self.num_envs)]

    @property
    def evaluation_tasks(self) -> list[str]:
        """The task of each row of the evaluation batch: each task once, or all the rows of a vector env."""
        return self.tasks if self._kind.startswith("vector") else [task.name for task in self._tasks]

    def seeds(self, seed: int) -> list[int]:
        """The seed of each training env. It depends on the env's place in the batch, not on who steps it."""
        return [derive_seed(seed, "env", index) for index in range(self.num_envs)]

    def zero_frames(self, *batch_shape: int) -> TensorDict:
        """Frames of zeros, with the fields that these envs fill in."""
        return zero_frames(self.schema, *batch_shape)

    def use_transforms(self, transforms: Transforms) -> None:
        """Wrap the envs with ``transforms``, which are set up already and like those that they were made with."""
        self.transforms = transforms
        self._assembly = replace(self._assembly, transforms=with_pixel_defaults(transforms, self._assembly.from_pixels))

    def open(self, indices: range | None = None, frames: TensorDict | None = None) -> EnvBatch:
        """Make the training envs, or those of them in ``indices``, to write into ``frames`` if given."""
        indices = range(self.num_envs) if indices is None else indices
        if self._kind == "vector" and len(indices) != self.num_envs:
            raise InputError(f"The vector env {self.id} cannot be split over workers. Use collector=sync.")
        names = [f"Env {index} ({self._task(index).id})" for index in indices]
        return self._open(indices, names, frames, self.frames_per_step, training=True)

    def open_for_evaluation(self) -> EnvBatch:
        """Make new envs, one for each of ``evaluation_tasks``, without the transforms that only training has."""
        indices = range(len(self.evaluation_tasks))
        names = [f"The evaluation env ({self._task(index).id})" for index in indices]
        return self._open(indices, names, frames=None, frames_per_step=len(indices), training=False)

    def open_for_filming(
        self, index: int, innermost: Callable[[Any], gym.Env], render_mode: str = "rgb_array"
    ) -> EnvBatch:
        """Row ``index`` of the evaluation batch alone, made to render, with ``innermost`` inside every layer."""
        if self._kind == "pool":
            raise InputError(f"envpool's {self.id} cannot be filmed. Use env.backend=gymnasium, or film nothing.")
        task = self._task(index)
        with ENVS, ExitStack() as on_failure:
            made = replace(self._loader, render=True, render_mode=render_mode).load(task, training=False)
            on_failure.callback(made.close)
            env = self._assembly.wrap(innermost(made), task.name, training=False)
            on_failure.pop_all()
        return EnvLoop([env], [f"The filmed env ({task.id})"], self.spaces, self.zero_frames(1), 1)

    def _task(self, index: int) -> Task:
        return self._tasks[index % len(self._tasks)]

    def _open(
        self, indices: range, names: list[str], frames: TensorDict | None, frames_per_step: int, training: bool
    ) -> EnvBatch:
        frames = self.zero_frames(len(indices)) if frames is None else frames
        whole_info, fields = bool(self.log_info or self._info_fields), list(self._info_fields)

        @ENVS
        def wrap(env: gym.Env, row: int) -> gym.Env:
            tally = Tally(self.log_info, frames["episode_info"].numpy()[row]) if self.log_info else None
            return self._assembly.wrap(env, self._task(indices[row]).name, training, tally)

        if self._kind in ("pool", "vector"):
            made = self._load(self._tasks[0], training)
            simulator = made if isinstance(made, EnvPool) else RowSimulator(made)
            return VectorBatch(simulator, wrap, names, self.spaces, frames, frames_per_step, fields, whole_info)
        with ENVS, ExitStack() as on_failure:
            envs, loaded = [], []
            for row, index in enumerate(indices):
                loaded.append(made := self._load(self._task(index), training))
                on_failure.callback(made.close)
                envs.append(wrap(OneRow(made, index, whole_info) if isinstance(made, VectorEnv) else made, row))
            require_distinct(self.id, loaded)
            on_failure.pop_all()
        return EnvLoop(envs, names, self.spaces, frames, frames_per_step, fields)

    @ENVS
    def _load(self, task: Task, training: bool) -> Any:
        if self._loader.backend == "envpool":
            return EnvPool(task.id, task.kwargs, self._loader.max_episode_steps)
        return self._loader.load(task, training)

    def _probe(self, task: Task) -> gym.Env:
        """Make the env once to learn what kind it is, and return a single env with its spaces."""
        made = self._load(task, training=True)
        self._info_fields |= declared_fields(made)
        if not isinstance(made, EnvPool | VectorEnv):
            if not self._assembly.action_mask and made.has_wrapper_attr(MASK_METHOD):
                log.info(f"{task.id} has {MASK_METHOD}(). Set env.action_mask=true to keep to its legal actions.")
            single: gym.Env = made
            return single
        with closing(made):
            warn_of_normalisers(task.id, made)
            require_distinct(task.id, [made])
            if unfit := self._assembly.env_changes + ["several tasks"] * (len(self._tasks) > 1):
                raise InputError(
                    f"{task.id} steps its envs as one, so rltrain cannot apply {', '.join(unfit)} to it. "
                    "Use the env's own settings in env.kwargs, or name a single env."
                )
            if isinstance(made, EnvPool):
                self._kind = "pool"
                return Relay(made.observation_space, made.action_space)
            self._adopt(made)
            return Relay(made.single_observation_space, made.single_action_space)

    def _adopt(self, vector: VectorEnv) -> None:
        if self.num_envs not in (1, vector.num_envs):
            raise InputError(
                f"The vector env {self.id} holds {vector.num_envs} envs, not env.num_envs={self.num_envs}. "
                f"Set env.num_envs={vector.num_envs}, or let its maker take num_envs."
            )
        self.num_envs = vector.num_envs
        self._kind = "vector" if can_stay_dense(vector) else "vector copies"
        if self._kind == "vector" and autoreset_mode(vector) != AutoresetMode.SAME_STEP:
            require_reset_options(self.id, vector)
        if self._kind == "vector copies" and self.num_envs > 1:
            log.warning(
                f"{self.id} spends a step on each reset, so rltrain runs {self.num_envs} copies of it and uses one "
                "env of each. For full speed, give it the autoreset mode SAME_STEP or DISABLED."
            )


@remembered
@standard_switches()
@checked
def make_env(
    id: str | Sequence[str | EnvObject] | EnvObject,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tasks: Mapping[str, Mapping[str, Any] | None] | None = None,
    num_envs: Count = 1,
    backend: Backend = "auto",
    max_episode_steps: Count | None = None,
    frame_skip: Count = 1,
    from_pixels: bool = False,
    wrappers: Sequence[WrapperEntry] = (),
    action_mask: bool = False,
    action_limit: Positive | None = None,
    log_info: Mapping[str, Any] | None = None,
    transforms: Sequence[Transform] = (),
) -> EnvFactory:
    """Describe ``num_envs`` envs. One of each task is made at once, to read its spaces and find mistakes early.

    ``id`` is a registered id or ``file.py:Class``, or an object: an env class, a factory, an instance or a
    ``VectorEnv``. A list of names makes several tasks, and a list of objects one env of each. ``kwargs`` go to whatever
    makes the env. An instance is trained on and never closed, while evaluation and workers get copies of it.

    ``wrappers`` are names, classes or functions of an env, innermost first. ``log_info`` maps keys of the ``info`` to
    reductions, such as ``{"is_success": "rate"}``. The other arguments are the ``env.*`` settings of the same names.
    """
    ordered = Transforms(transforms)
    assembly = Assembly(frame_skip, from_pixels, wrappers, with_pixel_defaults(ordered, from_pixels), action_mask)
    all_tasks = read_tasks(id, kwargs or {}, tasks)
    if backend == "envpool" and not all(isinstance(task.source, str) for task in all_tasks):
        raise InputError("env.backend=envpool takes one of envpool's ids, not an object. Remove env.backend.")
    if len(all_tasks) > len({task.name for task in all_tasks}) and num_envs not in (1, len(all_tasks)):
        raise InputError(f"The list gives {len(all_tasks)} envs, not env.num_envs={num_envs}. Remove env.num_envs.")
    if 1 < num_envs < len(all_tasks):
        raise InputError(f"env.num_envs={num_envs} is too few for {len(all_tasks)} tasks. Raise it.")
    loader = EnvLoader(backend, max_episode_steps, num_envs, from_pixels, assembly.frame_size)
    envs = EnvFactory(all_tasks, loader, assembly, ordered, action_limit, LoggedInfo(log_info))
    _calibrate(envs)
    return envs


def _calibrate(envs: EnvFactory) -> None:
    if frames := max((transform.calibration_frames for transform in envs.transforms), default=0):
        seed = derive_seed(torch.initial_seed(), "calibration")  # so it follows the run's seed, as the weights do
        with separate_randomness(seed), closing(envs.open()) as batch:
            obs = play_randomly(batch, envs.spaces.specs.action, frames, make_generator(seed, "actions"))
        envs.transforms.calibrate(obs)
