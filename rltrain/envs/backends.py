"""What each simulator needs before it behaves as a quiet Gymnasium env, or as a Simulator."""

import contextlib
import functools
import importlib.util
import io
import re
import sys
import warnings
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.core.console import log
from rltrain.core.errors import InputError, import_extra, missing_extra
from rltrain.envs.rendering import choose_gl

Backend = Literal[
    "auto",
    "gymnasium",
    "dm_control",
    "gym",
    "envpool",
    "tensor",
    "gymnax",
    "jumanji",
    "playground",
    "brax",
    "pettingzoo",
    "vmas",
    "smax",
]


class Adapter(NamedTuple):
    """The class is called as ``(env, num_envs, max_episode_steps, device=device)``, and its ``make`` finds an id."""

    simulator: str  # in rltrain.envs
    library: str  # an env is of this kind if one of its base classes comes from here
    draws_with_gl: bool = False
    has_agents: bool = False  # it also takes ``casting``
    hush: Any = contextlib.nullcontext  # guards the stream that the library chatters to, or replaces, as it loads


ADAPTERS = {  # by backend, which is also the name of its extra
    "tensor": Adapter("tensor_simulator.TensorSimulator", "rltrain.envs.tensor_env"),
    "gymnax": Adapter("adapters.gymnax.GymnaxSimulator", "gymnax"),
    "jumanji": Adapter("adapters.jumanji.JumanjiSimulator", "jumanji"),
    "playground": Adapter("adapters.physics.PlaygroundSimulator", "mujoco_playground", draws_with_gl=True),
    "brax": Adapter("adapters.physics.BraxSimulator", "brax", draws_with_gl=True),
    "vmas": Adapter("adapters.vmas.VmasSimulator", "vmas", has_agents=True, hush=contextlib.redirect_stderr),
    "smax": Adapter("adapters.smax.SmaxSimulator", "jaxmarl", has_agents=True, hush=contextlib.redirect_stdout),
}

_EXTRAS = {"mujoco": ("MuJoCo", "mujoco"), "box2d": ("Box2D", "box2d"), "pygame": ("pygame", "render")}
_GONE_FROM_NUMPY = {"float_": np.float64, "bool8": np.bool_}  # gym 0.26 uses them as it steps


def adapter_of(backend: str) -> Any:
    adapter = ADAPTERS[backend]
    if adapter.draws_with_gl and "mujoco" not in sys.modules:  # it settles on a way to render as it loads
        choose_gl()
    module, _, name = adapter.simulator.rpartition(".")
    with adapter.hush(io.StringIO()):
        import_extra(adapter.library, backend)
        return getattr(importlib.import_module(f"rltrain.envs.{module}"), name)


def backend_of(env: Any) -> str | None:
    """The one in ``ADAPTERS`` that can run this object. Some libraries have Gymnasium envs too."""
    env = env[0] if isinstance(env, tuple) and env else env  # gymnax makes an env with its parameters
    modules = [] if isinstance(env, gym.Env | gym.vector.VectorEnv) else [kind.__module__ for kind in type(env).__mro__]
    pairs = ((module, *entry) for module in modules for entry in ADAPTERS.items())
    return next((name for module, name, adapter in pairs if f"{module}.".startswith(f"{adapter.library}.")), None)


def is_scenario(maker: Any) -> bool:
    """A class of VMAS's, whose settings go to its ``make_world`` and not to its constructor."""
    return isinstance(maker, type) and hasattr(maker, "env_make_world")


def is_pettingzoo(env: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "pettingzoo" for kind in type(env).__mro__)


def register_family(env_id: str) -> None:
    """Import the package that registers this id, where Gymnasium does not do so itself."""
    if env_id in gym.registry:
        return
    if env_id.startswith("dm_control/"):
        if importlib.util.find_spec("dm_control") is None:
            raise missing_extra("dm_control", "dm-control")
        _import_shimmy("dm-control")
    elif re.search(r"^ALE/|NoFrameskip", env_id) or importlib.util.find_spec("ale_py"):
        import_extra("ale_py", "atari")  # also for ids such as Pong-v4, and for suggestions


def explain_missing(name: str, error: Exception) -> InputError:
    for word, (package, extra) in _EXTRAS.items():
        if word in str(error).lower():
            return missing_extra(package, extra)
    return InputError(f"env.id={name} needs a package that is not installed: {error}")


def as_gymnasium(env: Any, render_mode: str | None) -> Any:
    """Adapt an env of legacy gym or of DeepMind's interface, and leave anything else as it is."""
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        return env
    if "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env):
        for name, alias in _GONE_FROM_NUMPY.items():
            vars(np).setdefault(name, alias)
        return _ShareGenerator(_import_shimmy("gym").GymV26CompatibilityV0(env=env))
    if "dm_env" in sys.modules and isinstance(env, sys.modules["dm_env"].Environment):
        return _import_shimmy("dm-control").DmControlCompatibilityV0(env, render_mode=render_mode)
    return env


def hush_simulators() -> None:
    """ALE would print a banner, and MuJoCo would print each warning and append it to a MUJOCO_LOG.TXT here."""
    if ale := sys.modules.get("ale_py"):
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    if (mujoco := sys.modules.get("mujoco")) and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_log_mujoco_warning)


def _log_mujoco_warning(message: str) -> None:
    if re.search(r"unstable|is full|Insufficient", message):  # the physics is wrong, not just the model's style
        _warn_once(f"MuJoCo: {message.partition(' Time = ')[0]}")
    else:
        log.debug(f"MuJoCo: {message}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _import_shimmy(extra: str) -> Any:
    """shimmy imports every simulator that is installed, and dm_control settles on a way to render as it loads."""
    if "shimmy" not in sys.modules and importlib.util.find_spec("dm_control"):
        choose_gl()
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return import_extra("shimmy", extra)


class _ShareGenerator(gym.Wrapper):
    """Makes ``np_random`` the generator that the legacy env really draws from, so that a resumed run restores it."""

    def reset(self, **options: Any) -> Any:
        adapter: Any = self.env
        if options.get("seed") is None:
            adapter.gym_env.unwrapped.np_random = adapter.np_random
        result = adapter.reset(**options)
        adapter.np_random = adapter.gym_env.unwrapped.np_random
        return result
