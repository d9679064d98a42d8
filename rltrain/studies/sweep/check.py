"""Checks the configs of all jobs before the first starts, so that a wrong value stops a sweep at its start."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rltrain.core.errors import InputError
from rltrain.runs.folder import in_launch_dir
from rltrain.studies.local import ProcessDiedError, call_in_own_process

log = logging.getLogger("rltrain")

Config = dict[str, Any]


def check_jobs(configs: Sequence[Config]) -> Sequence[Config | InputError]:
    """Each config checked, or what is wrong with it.

    Checking imports the user's code, which must not get into the process that every job is forked from.
    """
    try:
        return list(call_in_own_process(partial(_check_all, configs)))
    except ProcessDiedError:  # the job whose code did that will do it again
        return configs


def _check_all(configs: Sequence[Config]) -> list[Config | InputError]:
    log.addFilter(_each_message_once())
    return [_check(config) for config in configs]


def _check(config: Config) -> Config | InputError:
    from rltrain.runs.check import check_config

    try:
        with in_launch_dir(config):
            return check_config(config)
    except InputError as error:
        return InputError(str(error))
    except (Exception, SystemExit):  # in the user's own code, which the job meets again and shows with its traceback
        return config


def _each_message_once() -> Callable[[logging.LogRecord], bool]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    return is_new
