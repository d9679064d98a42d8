"""Carries the envs' answers to ``envs.call``, ``get`` and ``set`` from a worker to the learner."""

import io
import pickle
import sys
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import cloudpickle

from rltrain.core.errors import InputError, RunError, describe_fault
from rltrain.envs import EnvBatch
from rltrain.envs.journal import Answer, Request


def answer_from_worker(batch: EnvBatch, indices: range, requests: Sequence[Request]) -> list[Answer]:
    """Each value is pickled apart, and a fault is an answer too, so that no mistake of a hook ends the worker."""
    sent = []
    for index, request, answer in zip(indices, requests, batch.reach(requests), strict=True):
        fault, file = answer.fault, io.BytesIO()
        if fault is not None and not isinstance(fault, InputError):
            fault = RunError(f"Env {index} failed in envs.{request.kind}('{request.name}'): {describe_fault(fault)}")
        try:
            _Pickler(file).dump(answer.value)
        except Exception as error:
            fault = InputError(f"A worker cannot send what '{request.name}' gives: {error}. Ask for plain data.")
        sent.append(Answer(None if fault else file.getvalue(), answer.is_change, fault))
    return sent


def join_answers(of_workers: Iterable[list[Answer]]) -> list[Answer]:
    return [one._replace(value=one.value and pickle.loads(one.value)) for answers in of_workers for one in answers]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A class of the script goes back by name. By value, it would overwrite the learner's own."""
        if isinstance(value, type) and value.__module__ == "__main__" and "<" not in value.__qualname__:
            return _of_the_script, (value.__qualname__,)
        return super().reducer_override(value)


def _of_the_script(name: str) -> Any:
    return reduce(getattr, name.split("."), sys.modules["__main__"])
