"""The signatures are the source of the defaults in configs/."""

import inspect
import sys

import pytest

import rltrain
from rltrain.losses.redq import REDQLoss
from tests.support import ROOT

sys.path.append(str(ROOT / "scripts"))
from write_defaults import option_files, with_defaults

BACKENDS = "or gymnasium, dm_control, gym, envpool, tensor, gymnax, jumanji, playground, brax, pettingzoo, vmas, smax"


def lines_to_write():
    pairs = ((file, with_defaults(file).splitlines(), file.read_text().splitlines()) for file in option_files())
    return [
        f"{file.stem}: {new.strip()}" for file, *texts in pairs for new, old in zip(*texts, strict=True) if new != old
    ]


def test_the_yaml_files_hold_the_defaults_of_the_signatures():
    assert lines_to_write() == [], "Run python scripts/write_defaults.py"


@pytest.mark.parametrize(
    ("function", "key", "default", "expected"),
    [
        (rltrain.make_trainer, "batch_size", 20_000, ["config: batch_size: 20_000"]),
        (rltrain.make_trainer, "profile", True, ["config: profile: true # say where the time went"]),
        (rltrain.make_env, "backend", "gym", [f"gymnasium: backend: gym # {BACKENDS}"]),
        (REDQLoss.__init__, "subset_size", 3, ["droq: subset_size: 3", "redq: subset_size: 3"]),
        (
            rltrain.VecNorm.__init__,
            "gamma",
            0.9,
            [f"{name}: gamma: ${{oc.select:loss.gamma,0.9}}" for name in ("vecnorm", "vecnorm_obs")],
        ),
    ],
)
def test_a_changed_default_reaches_its_lines_and_no_others(function, key, default, expected, monkeypatch):
    function = inspect.unwrap(function)
    signature = inspect.signature(function)
    changed = [one.replace(default=default) if one.name == key else one for one in signature.parameters.values()]
    monkeypatch.setattr(function, "__signature__", signature.replace(parameters=changed), raising=False)
    assert lines_to_write() == expected
