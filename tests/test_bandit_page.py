import pytest
from sklearn.datasets import load_digits

from tests import pages
from tests.support import read_summary


@pytest.mark.slow
def test_the_bandit_names_held_out_digits():
    script = pages.follow("docs/bandit.md")["accuracy.py"]
    summary = read_summary(pages.runs()[-1])
    assert (summary["runtime"], summary["eval_return_mean"] >= 0.9, script["accuracy"] >= 0.9) == ("native", True, True)

    trained, held_out = ({*map(bytes, script["Digits"](held).images.numpy())} for held in (False, True))
    assert trained.isdisjoint(held_out)
    assert len(trained | held_out) == len(load_digits().data)
