"""A seeded part of ``scripts/differential``."""

import random

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_samples_of_torchs_operators_and_modules_give_eagers_results():
    from tests.runtime.differential import cases, compare  # torch's databases take seconds to import

    operators, modules = cases(seed=0, samples=1)
    chosen = [*random.Random(0).sample(sorted(operators), 150), *random.Random(0).sample(sorted(modules), 40)]
    outcomes = []
    for name in chosen:
        for case in (operators | modules)[name]():
            try:
                outcomes.append(compare(*case))
            except AssertionError as error:
                pytest.fail(f"{name}: {error}")
    assert outcomes.count(None) > 0.85 * len(outcomes) > 150  # replayed, and so really compared
