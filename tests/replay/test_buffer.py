import copy
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rltrain.core.errors import InputError
from rltrain.replay import make_replay_buffer
from rltrain.runs.storage import read_checkpoint, write_checkpoint
from tests.replay.parts import NUMBER, NaiveReplay, assert_same, blank_envs, filled, image, random_rollout, rollout_of

SPACES = [
    NUMBER,
    image(3, 8, 8),
    spaces.Dict(
        left=image(8, 8, 2),
        rest=spaces.Tuple([image(2, 8, 9, 3), spaces.Discrete(4), spaces.Box(-1, 1, (2, 3))]),
    ),
]
BUFFERS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["uniform", "prioritized"]),
        "size": st.integers(1, 30),
        "n_step": st.integers(1, 5),
        "storage": st.sampled_from(["memory", "memmap"]),
        "prefetch": st.integers(0, 3),
    }
)
ROLLOUTS = st.lists(st.integers(1, 12), min_size=2, max_size=6)


@settings(max_examples=60)
@given(BUFFERS, st.sampled_from(SPACES), st.integers(1, 4), ROLLOUTS, st.integers(0, 999))
def test_samples_are_what_a_naive_buffer_held_when_they_were_drawn(options, space, num_envs, lengths, seed):
    envs, random = blank_envs(space, num_envs), np.random.default_rng(seed)
    buffer, naive = make_replay_buffer(envs, **options), NaiveReplay(options["size"], num_envs, options["n_step"])
    history, out = [], None
    for length in lengths:
        rollout = random_rollout(envs, length, random)
        buffer.add(rollout)
        naive.add(rollout)
        if random.random() < 0.3:
            env = int(random.integers(num_envs))
            buffer.end_episodes([env])
            naive.end_episode(env)
        assert len(buffer) == len(naive.held())
        history.append(copy.deepcopy(naive))
        out = buffer.sample(16, out)
        history[max(0, len(history) - 1 - options["prefetch"])].check(out)
    buffer.close()


@settings(max_examples=30)
@given(BUFFERS, st.sampled_from(SPACES), st.integers(1, 3), ROLLOUTS, st.booleans())
def test_a_restored_buffer_goes_on_as_the_saved_one_did(tmp_path_factory, options, space, num_envs, lengths, in_place):
    envs, folder = blank_envs(space, num_envs), tmp_path_factory.mktemp("state") / "saved"

    def use(buffer, seed):
        random, samples = np.random.default_rng(seed), []
        for length in lengths:
            buffer.add(random_rollout(envs, length, random))
            samples.append(buffer.sample(8))
            if options["kind"] == "prioritized":
                buffer.update_priorities(samples[-1]["index"], random.normal(size=8) * 3)
        return dict(enumerate(samples))

    saved = make_replay_buffer(envs, **options)
    use(saved, seed=1)
    write_checkpoint(folder, {"replay": saved.state_dict()})
    expected, added = use(saved, seed=2), saved.added
    restored = saved if in_place else make_replay_buffer(envs, **options, seed=5)
    state = read_checkpoint(folder, "replay")
    for _ in range(2):  # the second time shows that going on left the state as it was
        restored.load_state_dict(state)
        assert_same(use(restored, seed=2), expected)
        assert restored.added == added
    saved.close()
    restored.close()


def test_the_state_is_contiguous_views_of_the_filled_rows():
    buffer = filled([1, 2, 3], size=100, kind="prioritized")
    state = buffer.state_dict()
    for name, column in state["ring"]["rows"].items():
        assert (len(column), column.is_contiguous()) == (3, True)
        assert column.data_ptr() == buffer.storage[name].data_ptr()
    buffer.update_priorities([1], [0.0])
    assert len(state["priorities"]) == 3
    assert state["priorities"][1] < 1


def test_a_state_of_another_size_is_refused():
    with pytest.raises(InputError, match="size=8, and this has 9"):
        filled([1], size=9).load_state_dict(filled([1], size=8).state_dict())


def test_every_held_frame_is_equally_likely():
    rewards = filled(range(13), size=5).sample(20_000)["reward"].long()
    assert (rewards.bincount() / 20_000).tolist() == pytest.approx([0] * 8 + [0.2] * 5, abs=0.015)


def test_the_seed_decides_the_samples():
    first, again, other = (filled(range(99), size=99, seed=seed).sample(32)["index"].tolist() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("storage", ["memory", "memmap"])
def test_later_writes_and_closing_cannot_change_a_sample(storage, prefetch):
    buffer = filled([1] * 4, size=4, storage=storage, prefetch=prefetch)
    sample = buffer.sample(8)
    buffer.add(rollout_of(blank_envs(), [2] * 4))
    later = [buffer.sample(count) for count in (8, 8, 8, 5)]
    buffer.close()
    assert type(sample["reward"]) is torch.Tensor
    assert sample["reward"].tolist() == [1] * 8
    assert later[-1]["reward"].tolist() == [2] * 5


def test_closing_ends_the_prefetching_thread():
    before = set(threading.enumerate())
    buffer = filled([1], size=4, prefetch=2)
    buffer.sample(4)
    (thread,) = set(threading.enumerate()) - before
    buffer.close()
    assert not thread.is_alive()


def test_misuse_from_python_is_explained():
    envs = blank_envs(num_envs=2)
    buffer, rollout = make_replay_buffer(envs, size=8), random_rollout(envs, 3, np.random.default_rng(0))
    with pytest.raises(InputError, match="empty"):
        buffer.sample(4)
    with pytest.raises(InputError, match=r"\[time, 2\], not \[6\]"):
        buffer.add(rollout.reshape(6))
    with pytest.raises(InputError, match="needs 'truncated'"):
        buffer.add(rollout.exclude("truncated"))
    buffer.add(rollout)
    out = buffer.sample(4, buffer.sample(4))
    with pytest.raises(InputError, match="earlier sample of 5"):
        buffer.sample(5, out)
    with pytest.raises(RuntimeError, match="locked"):
        out["reward"] = torch.zeros(4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 1.5}, "size must be a whole number"),
        ({"size": 1e12}, r"size=1,000,000,000,000 needs 18,000\.0 GB of memory"),  # 4 floats and 2 flags a row
        ({"size": 1e12, "kind": "prioritized"}, r"needs 27,000\.0 GB of memory"),
        ({"size": 1e12, "storage": "memmap"}, r"needs 18,000\.0 GB of disk, and .* has .*B free"),
        ({"storage": "mmap"}, "Did you mean 'memmap'"),
        ({"n_step": 0}, "n_step must be at least 1"),
        ({"scratch_dir": ["a"]}, "scratch_dir must be"),
        ({"alpha": 0.5}, "alpha needs replay_buffer=prioritized"),
        ({"kind": "prioritized", "beta": 2}, "beta must be from 0 to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        make_replay_buffer(blank_envs(), **options)


def test_a_size_may_be_written_as_a_float():
    assert make_replay_buffer(blank_envs(), size=1e6).storage.batch_size == (1_000_000,)


@pytest.mark.parametrize(("size", "warns"), [(3, True), (4, False)])
def test_a_buffer_that_cannot_hold_one_step_of_the_envs_is_warned_of(size, warns, caplog):
    make_replay_buffer(blank_envs(num_envs=4), size=size)
    assert ("less than one step of the 4 envs" in caplog.text) == warns
