"""The description of a batch of envs, from which collectors and evaluations each open their own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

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
from rltrain.envs.actions import TensorActions
from rltrain.envs.assembly import Assembly
from rltrain.envs.backends import Backend
from rltrain.envs.batch import EnvBatch, EnvLoop
from rltrain.envs.conventions import (
    autoreset_mode,
    can_stay_dense,
    declared_device,
    gives_tensors,
    is_one_instance,
    observation_groups,
)
from rltrain.envs.info import LoggedInfo, Tally
from rltrain.envs.lineup import AgentSettings, Casting
from rltrain.envs.loading import EnvLoader
from rltrain.envs.masks import MASK_METHOD
from rltrain.envs.pool import EnvPool
from rltrain.envs.preprocessing import ACTION_MASK, PreprocessedSpaces, with_pixel_defaults
from rltrain.envs.random_play import play_randomly
from rltrain.envs.reach import ReachableEnvs
from rltrain.envs.relay import NoEnv, Relay
from rltrain.envs.repairs import layers, require_reset_options
from rltrain.envs.rows import RowBatch
from rltrain.envs.simulator import Simulator
from rltrain.envs.simulator_batch import SimulatorBatch
from rltrain.envs.sources import EnvObject, EnvSource, require_distinct
from rltrain.envs.tasks import Task, read_tasks, require_same_spaces
from rltrain.envs.tensor_simulator import TensorSimulator
from rltrain.envs.vector import OneRow, VectorSimulator
from rltrain.envs.wrappers import WrapperEntry, warn_of_normalisers
from rltrain.transforms import Transform, Transforms
from rltrain.transforms.team import set_up


@dataclass(frozen=True)
class Traits:
    """What the env is like, as its first making has shown. The defaults are those of a single Gymnasium env."""

    steps_as_one: bool = False  # a Simulator holds all the envs
    has_own_size: bool = False  # a vector env, so rltrain cannot ask for more envs or fewer
    gives_tensors: bool = False
    one_instance: bool = False
    recordable: bool = False
    device: torch.device | None = None  # a simulator's, unless it is asked to move


class EnvSeeds(Sequence[int]):
    """Derived as they are read, since most simulators take one seed for thousands of envs."""

    def __init__(self, seed: int, indices: range) -> None:
        self._seed, self._indices = seed, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, place: Any) -> Any:
        found = self._indices[place]
        return EnvSeeds(self._seed, found) if isinstance(found, range) else derive_seed(self._seed, "env", found)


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
        self._tasks, self._loader, self._assembly = tasks, loader, assembly
        self.traits = Traits()
        self.time_limit = loader.max_episode_steps  # in the agent's steps, if it is known
        self.is_playable = not any(isinstance(getattr(task.source, "instance", None), NoEnv) for task in tasks)
        self.num_envs = max(loader.num_envs, len(tasks))
        self.batches = 1  # how many like this the run steps side by side: one for each rank
        self._info_fields: dict[str, FrameField] = {}  # the envs' own frame fields, which each step's info fills in
        with ENVS:
            spaces = [self._probe(task, action_limit) for task in tasks]
        if not torch.cuda.is_initialized():  # CUDA would start from the seed that was given last, which may be an env's
            torch.cuda.manual_seed_all(torch.initial_seed())
        require_same_spaces(tasks, spaces)
        is_one = self.traits.steps_as_one or self.traits.has_own_size
        sources = [self._task(index).source for index in range(1 if is_one else self.num_envs)]
        require_distinct(self.id, [each.instance for each in sources if isinstance(each, EnvSource) and not each.maker])
        self.spaces: PreprocessedSpaces = spaces[0]  # with ``spaces.specs``, what rollouts and replay hold
        self._seat_agents()
        self.transforms, self.specs = set_up(transforms, self.spaces.specs)  # the specs are what the networks see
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
    def info_fields(self) -> list[str]:
        """The frame fields that come from each step's info."""
        return list(self._info_fields)

    @property
    def sets_own_size(self) -> bool:
        """Whether ``num_envs`` follows from the tasks or from a vector env, and not from the setting."""
        return self.num_envs != self._loader.num_envs

    @property
    def tasks(self) -> list[str]:
        """The task of each training env."""
        return ([task.name for task in self._tasks] * self.num_envs)[: self.num_envs]

    @property
    def one_instance(self) -> bool:
        """Whether a process can hold only one of these simulators, which evaluation then borrows."""
        return self.traits.one_instance

    @property
    def gives_tensors(self) -> bool:
        """Whether the training envs are a simulator in torch or JAX."""
        return self.traits.gives_tensors

    @property
    def films_as_batch(self) -> bool:
        """Whether a video comes from an evaluation batch's ``simulator``, and not from ``open_for_filming``."""
        return self.gives_tensors and not self._loader.trains_on_twin(self._tasks[0])

    @property
    def evaluation_tasks(self) -> list[str]:
        """The task of each row of the evaluation batch: each task once, or all the rows of a vector env."""
        return self.tasks if self.traits.has_own_size else [task.name for task in self._tasks]

    def seeds(self, seed: int) -> Sequence[int]:
        """The seed of each training env. It depends on the env's place in the batch, not on who steps it."""
        seeds = EnvSeeds(seed, range(self.num_envs))
        return seeds if self.gives_tensors else list(seeds)

    def zero_frames(self, *batch_shape: int) -> TensorDict:
        """Frames of zeros, with the fields that these envs fill in."""
        return zero_frames(self.schema, *batch_shape)

    def use_transforms(self, transforms: Transforms) -> None:
        """Wrap the envs with ``transforms``, which are set up already and like those that they were made with."""
        self.transforms = transforms
        self._assembly = replace(self._assembly, transforms=with_pixel_defaults(transforms, self._assembly.from_pixels))

    def open(
        self, indices: range | None = None, frames: TensorDict | None = None, device: torch.device | None = None
    ) -> EnvBatch:
        """Make the training envs, or those of them in ``indices``, to write into ``frames`` if given.

        A simulator that can run anywhere runs on ``device``.
        """
        indices = range(self.num_envs) if indices is None else indices
        if self.traits.steps_as_one and self.traits.has_own_size and len(indices) != self.num_envs:
            raise InputError(f"The vector env {self.id} cannot be split over workers. Use collector=sync.")
        batch = self._open(replace(self._loader, device=device), indices, frames, self.frames_per_step, training=True)
        batch.is_borrowed = any(isinstance(task.source, EnvSource) and not task.source.maker for task in self._tasks)
        return batch

    def open_for_evaluation(self, episodes: int = 1, render: bool = False) -> EnvBatch:
        """Make new envs, one for each of ``evaluation_tasks``, without the transforms that only training has.

        A simulator that can have any size gets an env for each of the ``episodes``. With ``render`` it can draw.
        """
        has_any_size = self.films_as_batch and not self.traits.has_own_size
        indices = range(episodes if has_any_size else len(self.evaluation_tasks))
        loader = replace(self._loader, render=True) if render and self.films_as_batch else self._loader
        return self._open(loader, indices, frames=None, frames_per_step=len(indices), training=False)

    def open_for_filming(
        self, index: int, innermost: Callable[[Any], gym.Env], render_mode: str = "rgb_array"
    ) -> EnvBatch:
        """Row ``index`` of the evaluation batch alone, made to render, with ``innermost`` inside every layer."""
        if self._loader.backend == "envpool":
            raise InputError(f"envpool's {self.id} cannot be filmed. Use env.backend=gymnasium, or film nothing.")
        task = self._task(index)
        with ENVS, ExitStack() as on_failure:
            made: Any = replace(self._loader, render=True, render_mode=render_mode).load(task, training=False)
            on_failure.callback(made.close)
            env = self._assembly.wrap(innermost(made), task.name, training=False)
            on_failure.pop_all()
        return EnvLoop([env], [f"The filmed env ({task.id})"], self.spaces, self.zero_frames(1), 1)

    def _task(self, index: int) -> Task:
        return self._tasks[index % len(self._tasks)]

    def _open(
        self, loader: EnvLoader, indices: range, frames: TensorDict | None, frames_per_step: int, training: bool
    ) -> EnvBatch:
        fields, tasks = list(self._info_fields), self._tasks
        loader = replace(loader, whole_info=bool(self.log_info or fields), action_mask=self._assembly.action_mask)

        def name(row: int) -> str:
            return f"{f'Env {indices[row]}' if training else 'The evaluation env'} ({self._task(indices[row]).id})"

        @ENVS
        def wrap(env: gym.Env, row: int) -> gym.Env:
            tally = Tally(self.log_info, rows["episode_info"].numpy()[row]) if self.log_info else None
            return self._assembly.wrap(env, self._task(indices[row]).name, training, tally)

        simulator = None
        if self.traits.steps_as_one and (training or not loader.trains_on_twin(tasks[0])):
            simulator = self._simulator(loader, len(indices), training)
            # Preprocessing wraps single envs, and the memory that workers share is on the host.
            if set(self.spaces.steps) <= {ACTION_MASK} and (frames is None or simulator.device.type == "cpu"):
                frames = zero_frames(self.schema, len(indices), device=simulator.device) if frames is None else frames
                return SimulatorBatch(simulator, name, self.spaces, frames, frames_per_step, fields, self.log_info)
        rows = self.zero_frames(len(indices)) if frames is None else frames
        names = list(map(name, range(len(indices))))
        if simulator:
            return RowBatch(simulator, wrap, names, self.spaces, rows, frames_per_step, fields, loader.action_mask)
        with ENVS, ExitStack() as on_failure:
            envs, loaded = [], list[Any]()
            for row, index in enumerate(indices):
                loaded.append(loader.load(self._task(index), training))
                on_failure.callback((made := loaded[-1]).close)
                envs.append(wrap(OneRow(made, index, loader.whole_info) if isinstance(made, VectorEnv) else made, row))
            require_distinct(self.id, loaded)
            on_failure.pop_all()
        return EnvLoop(envs, names, self.spaces, rows, frames_per_step, fields)

    @ENVS
    def _simulator(self, loader: EnvLoader, count: int, training: bool) -> Simulator:
        loader = loader if self.traits.has_own_size else replace(loader, num_envs=count)
        # A table that its constructor draws is part of the task, so workers and evaluations must get the same.
        with separate_randomness(0) if self.gives_tensors and not self.traits.has_own_size else nullcontext():
            made = loader.load(self._tasks[0], training)
        if isinstance(made, VectorEnv):
            return VectorSimulator(made, loader.action_mask, loader.whole_info, self.traits.device)
        assert isinstance(made, Simulator)
        return made

    def _probe(self, task: Task, action_limit: float | None) -> PreprocessedSpaces:
        """Make the env once, to learn its traits and its spaces."""
        made = self._loader.load(task, training=True)
        self._info_fields |= declared_fields(made)
        if not isinstance(made, Simulator | VectorEnv):
            if not self._assembly.action_mask and made.has_wrapper_attr(MASK_METHOD):
                log.info(f"{task.id} has {MASK_METHOD}(). Set env.action_mask=true to keep to its legal actions.")
            self.time_limit = self._assembly.time_limit(layers(made))
            return self._assembly.read_spaces(made, task.name, action_limit, self._info_fields)
        with closing(made):
            warn_of_normalisers(task.id, made)
            require_distinct(task.id, [made])
            if unfit := self._assembly.env_changes + ["several tasks"] * (len(self._tasks) > 1):
                raise InputError(
                    f"{task.id} steps its envs as one, so rltrain cannot apply {', '.join(unfit)} to it. "
                    "Use the env's own settings in env.kwargs, or name a single env."
                )
            if isinstance(made, VectorEnv):
                self._adopt(made)
                relay = Relay(made.single_observation_space, made.single_action_space)
            else:
                in_torch = not isinstance(made, EnvPool)
                self.traits = Traits(True, made.has_own_size, in_torch, made.one_instance, made.recordable, made.device)
                if made.has_own_size:
                    self._adopt_size(made.num_envs)
                relay = Relay(made.observation_space, made.action_space)
                if self._assembly.action_mask and self.gives_tensors:
                    raise InputError(f"The mask of {task.id} belongs in its observation. Remove env.action_mask.")
            spaces = self._assembly.read_spaces(relay, task.name, action_limit, self._info_fields)
            if isinstance(made, VectorEnv):
                spaces.set_groups(*observation_groups(made, spaces.specs.obs))
            else:
                spaces.set_groups(list(made.actor_keys), list(made.critic_keys))
            if isinstance(made, TensorSimulator):
                made.try_out(TensorActions(spaces.decode_actions, made.device))
            return spaces

    def _seat_agents(self) -> None:
        casting = self._loader.casting
        if casting.lineup is None:
            if casting.settings != AgentSettings():
                raise InputError(
                    f"{self.id} has one agent, and this loss or the agents section is for several. "
                    "Use a loss such as loss=ppo, and no agents.* settings."
                )
            return
        if unfit := self.spaces.env_changes + self.spaces.steps + ["several tasks"] * (len(self._tasks) > 1):
            raise InputError(
                f"{', '.join(unfit)} cannot be applied to {self.id}, which has several agents. "
                "Wrap the env in a function of your own, and name that as env.id."
            )
        self.spaces.set_lineup(casting.lineup)

    def _adopt_size(self, count: int) -> None:
        if self.num_envs not in (1, count):
            raise InputError(
                f"The vector env {self.id} holds {count} envs, not env.num_envs={self.num_envs}. "
                f"Set env.num_envs={count}, or let its maker take num_envs."
            )
        self.num_envs = count

    def _adopt(self, vector: VectorEnv) -> None:
        self._adopt_size(vector.num_envs)
        is_dense = can_stay_dense(vector)
        in_torch = is_dense and gives_tensors(vector)
        device = declared_device(vector) if in_torch else None  # a numpy env may hold a network on a GPU
        self.traits = Traits(is_dense, True, in_torch, bool(is_one_instance(vector)), device=device)
        if is_dense and autoreset_mode(vector) != AutoresetMode.SAME_STEP:
            require_reset_options(self.id, vector)
        if not is_dense and self.num_envs > 1:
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
    agents: Mapping[str, Any] | None = None,
) -> EnvFactory:
    """Describe ``num_envs`` envs. One of each task is made at once, to read its spaces and find mistakes early.

    ``id`` is a registered id or ``file.py:Class``, or an object: an env class, a factory or an instance, also of
    a ``VectorEnv`` or a ``TensorEnv``.
    A list of names makes several tasks, and a list of objects one env of each. ``kwargs`` go to whatever
    makes the env. An instance is trained on and never closed, while evaluation and workers get copies of it.

    ``wrappers`` are names, classes or functions of an env, innermost first. ``log_info`` maps keys of the ``info`` to
    reductions, such as ``{"is_success": "rate"}``. The other arguments are the ``env.*`` settings of the same names,
    and ``agents`` is the config's section of that name, for an env with several.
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
    casting = Casting(AgentSettings.of(agents), action_limit)
    loader = EnvLoader(backend, max_episode_steps, num_envs, from_pixels, assembly.frame_size, casting=casting)
    envs = EnvFactory(all_tasks, loader, assembly, ordered, action_limit, LoggedInfo(log_info))
    _calibrate(envs)
    return envs


def _calibrate(envs: EnvFactory) -> None:
    frames = max((transform.calibration_frames for transform in envs.transforms), default=0)
    if frames and envs.is_playable:
        seed = derive_seed(torch.initial_seed(), "calibration")  # so it follows the run's seed, as the weights do
        with separate_randomness(seed), closing(envs.open()) as batch:
            obs = play_randomly(batch, envs.spaces.specs.action, frames, make_generator(seed, "actions"))
        envs.transforms.calibrate(obs)
