"""Gymnasium's classic control tasks in plain torch, which ``env.backend=tensor`` trains on.

Each has the spaces, time limit, start distribution and arguments of its original, and computes in float32.
"""

from math import inf, pi, radians

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rltrain.envs.tensor_env import State, TensorEnv


def _within(*limits: float) -> Box:
    high = np.array(limits, np.float32)
    return Box(-high, high)


def _wrap(angle: Tensor) -> Tensor:
    """The same angle, between -pi and pi."""
    return (angle + pi) % (2 * pi) - pi


class Pendulum(TensorEnv):
    """Swing a rod up with a weak motor and hold it there. The angle is 0 at the top, and ``g`` is gravity."""

    observation_space, action_space = _within(1, 1, 8), _within(2)
    max_episode_steps = 200

    def __init__(self, g: float = 10.0) -> None:
        self.g = g

    def reset(self, count: int) -> State:
        angle, spin = 2 * torch.rand(2, count, device=self.device) - 1
        return {"angle": pi * angle, "spin": spin}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]], dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        angle, spin, torque, dt = state["angle"], state["spin"], action[:, 0].clamp(-2, 2), 0.05
        reward = -0.001 * torque**2 - 0.1 * spin**2 - angle**2
        spin = (spin + 1.5 * self.g * dt * angle.sin() + 3 * dt * torque).clamp(-8, 8)
        return {"angle": _wrap(angle + dt * spin), "spin": spin}, reward, torch.zeros_like(reward, dtype=torch.bool)


class CartPole(TensorEnv):
    """Push a cart left or right to keep its pole up.

    Each step pays 1. With ``sutton_barto_reward``, the last step of a failure pays -1 and the others 0.
    """

    max_position, max_angle = 2.4, radians(12)
    observation_space, action_space = _within(2 * max_position, inf, 2 * max_angle, inf), Discrete(2)
    max_episode_steps = 500

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        self.sutton_barto_reward = sutton_barto_reward

    def reset(self, count: int) -> State:
        position, velocity, angle, spin = 0.1 * torch.rand(4, count, device=self.device) - 0.05
        return {"position": position, "velocity": velocity, "angle": angle, "spin": spin}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["position"], state["velocity"], state["angle"], state["spin"]], dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        position, velocity, angle, spin = state["position"], state["velocity"], state["angle"], state["spin"]
        gravity, force, mass, half_length, dt = 9.8, 10.0, 1.1, 0.5, 0.02
        pole_share = 0.1 / mass
        sin, cos = angle.sin(), angle.cos()

        push = force / mass * (2 * action.float() - 1) + pole_share * half_length * spin**2 * sin
        angular_acceleration = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_share * cos**2))
        acceleration = push - pole_share * half_length * angular_acceleration * cos
        position, velocity = position + dt * velocity, velocity + dt * acceleration
        angle, spin = angle + dt * spin, spin + dt * angular_acceleration

        failed = (position.abs() > self.max_position) | (angle.abs() > self.max_angle)
        reward = -failed.float() if self.sutton_barto_reward else torch.ones_like(angle)
        return {"position": position, "velocity": velocity, "angle": angle, "spin": spin}, reward, failed


class Acrobot(TensorEnv):
    """Swing the tip of two hanging links a link's length above their pivot, with a motor at the joint between them."""

    observation_space, action_space = _within(1, 1, 1, 1, 4 * pi, 9 * pi), Discrete(3)
    max_episode_steps = 500

    def reset(self, count: int) -> State:
        angle1, angle2, spin1, spin2 = 0.2 * torch.rand(4, count, device=self.device) - 0.1
        return {"angle1": angle1, "angle2": angle2, "spin1": spin1, "spin2": spin2}

    def observe(self, state: State) -> Tensor:
        angle1, angle2, spin1, spin2 = state["angle1"], state["angle2"], state["spin1"], state["spin2"]
        return torch.stack([angle1.cos(), angle1.sin(), angle2.cos(), angle2.sin(), spin1, spin2], dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        joints = torch.stack([state["angle1"], state["angle2"], state["spin1"], state["spin2"]])
        torque, dt = action.float() - 1, 0.2

        # One step of the classical Runge-Kutta method.
        k1 = self._derivative(joints, torque)
        k2 = self._derivative(joints + dt / 2 * k1, torque)
        k3 = self._derivative(joints + dt / 2 * k2, torque)
        k4 = self._derivative(joints + dt * k3, torque)
        angle1, angle2, spin1, spin2 = joints + dt / 6 * (k1 + 2 * (k2 + k3) + k4)

        state = {
            "angle1": _wrap(angle1),
            "angle2": _wrap(angle2),
            "spin1": spin1.clamp(-4 * pi, 4 * pi),
            "spin2": spin2.clamp(-9 * pi, 9 * pi),
        }
        raised = angle1.cos() + (angle1 + angle2).cos() < -1
        return state, raised.float() - 1, raised

    @staticmethod
    def _derivative(joints: Tensor, torque: Tensor) -> Tensor:
        """The equations of motion, for links of unit mass, length and moment of inertia, balanced at their middles."""
        angle1, angle2, spin1, spin2 = joints
        gravity, sin, cos = 9.8, angle2.sin(), angle2.cos()
        inertia1, coupling, inertia2 = 3.5 + cos, 1.25 + 0.5 * cos, 1.25  # the mass matrix

        weight2 = 0.5 * gravity * (angle1 + angle2).sin()
        force1 = (spin1 + 0.5 * spin2) * spin2 * sin - 1.5 * gravity * angle1.sin() - weight2
        force2 = torque - 0.5 * spin1**2 * sin - weight2

        acceleration2 = (inertia1 * force2 - coupling * force1) / (inertia1 * inertia2 - coupling**2)
        acceleration1 = (force1 - coupling * acceleration2) / inertia1
        return torch.stack([spin1, spin2, acceleration1, acceleration2])


class _Valley(TensorEnv):
    """What both mountain cars share: a car too weak to climb to the goal without rocking to and fro."""

    observation_space = Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32))
    goal_position: float

    def __init__(self, goal_velocity: float = 0.0) -> None:
        self.goal_velocity = goal_velocity

    def reset(self, count: int) -> State:
        position = 0.2 * torch.rand(count, device=self.device) - 0.6
        return {"position": position, "velocity": torch.zeros_like(position)}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["position"], state["velocity"]], dim=1)

    def drive(self, state: State, force: Tensor) -> tuple[State, Tensor]:
        """The next state, and whether the car has arrived."""
        velocity = (state["velocity"] + force - 0.0025 * (3 * state["position"]).cos()).clamp(-0.07, 0.07)
        position = (state["position"] + velocity).clamp(-1.2, 0.6)
        velocity = torch.where(position <= -1.2, velocity.clamp(min=0), velocity)  # the left wall stops the car
        arrived = (position >= self.goal_position) & (velocity >= self.goal_velocity)
        return {"position": position, "velocity": velocity}, arrived


class MountainCar(_Valley):
    """Push left, coast or push right, at a cost of 1 a step, to reach the goal at ``goal_velocity`` or faster."""

    action_space = Discrete(3)
    max_episode_steps, goal_position = 200, 0.5

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        state, arrived = self.drive(state, 0.001 * (action.float() - 1))
        return state, torch.full_like(state["position"], -1), arrived


class MountainCarContinuous(_Valley):
    """Pay for the square of the throttle, and earn 100 for reaching the goal at ``goal_velocity`` or faster."""

    action_space = _within(1)
    max_episode_steps, goal_position = 999, 0.45

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        throttle = action[:, 0]
        state, arrived = self.drive(state, 0.0015 * throttle.clamp(-1, 1))
        return state, 100 * arrived.float() - 0.1 * throttle**2, arrived


TWINS: dict[str, type[TensorEnv]] = {
    "Pendulum-v1": Pendulum,
    "CartPole-v1": CartPole,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
}
