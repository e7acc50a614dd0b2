import json
import sys

import jax
import numpy as np
import pytest

from benchmarks.cases import MODELS, Case
from benchmarks.measure import case_config
from ebml_jax.config import build, build_data, build_method
from ebml_jax.data import Schema
from ebml_jax.training.settings import Training
from tests.small import assert_close, finish, norm, start


def record_noise(monkeypatch, function):
    """Makes `function` also return its random numbers, in the order of their drawing."""

    def recording(*arguments):
        drawn = []
        with monkeypatch.context() as patch:
            for name in ("normal", "uniform"):

                def draw(*given, original=getattr(jax.random, name), **options):  # noqa: B008
                    drawn.append(original(*given, **options))
                    return drawn[-1]

                patch.setattr(jax.random, name, draw)
            value = function(*arguments)
        # Flax also calls initializers, to check shapes. Their draws belong to another trace.
        return value, [noise for noise in drawn if type(noise) is type(value)]

    return recording


@pytest.mark.parametrize("model", MODELS)
def test_pytorch_gives_the_same_loss_and_gradients(model, monkeypatch):
    torch = pytest.importorskip("torch", reason="needs the extra `benchmark`")
    from benchmarks.pytorch.layers import Episode
    from benchmarks.pytorch.training import TorchTrainer

    config = case_config(Case("batch", model, batch=3))
    method, source = build_method(config, Schema.plain(1, 1)), build_data(config).load().train
    keys = jax.random.split(jax.random.key(0), 3)
    tasks = jax.jit(jax.vmap(source.sample))(keys)
    params = jax.jit(method.init)(keys[0], jax.tree.map(lambda leaf: leaf[0], tasks))
    one = record_noise(monkeypatch, lambda *given: sum(method.losses(*given)[0].values()))

    def mean_loss(params):
        losses, drawn = jax.vmap(one, (None, 0, 0))(params, keys, tasks)
        return losses.mean(), drawn

    (loss, drawn), gradient = jax.jit(jax.value_and_grad(mean_loss, has_aux=True))(params)
    parts = (np.concatenate(pair, 1, dtype=np.float32) for pair in zip(*tasks[:2], strict=True))
    batch = Episode(*map(torch.tensor, parts))
    for form in ("loop", "vmap"):
        twin = TorchTrainer(method, source, build(Training(), config.train), params, form)
        noise = {
            name: torch.tensor(np.asarray(part))
            for name, part in zip(twin.twin.noise_shapes(), drawn, strict=False)
        }
        assert jax.tree.map(np.shape, twin.draw()) == jax.tree.map(np.shape, (batch, noise))
        theirs, their_loss = jax.tree.map(
            lambda leaf: leaf.detach().numpy(), twin.gradient(twin.params, batch, noise)
        )
        assert_close(their_loss, loss)
        ours = {name: getattr(gradient, name) for name in theirs}
        for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            assert np.linalg.norm(mine - other) <= 2e-3 * np.linalg.norm(mine) + 1e-7
        twin.step()
        stepped = jax.tree.map(lambda leaf: leaf.detach().numpy(), twin.params["learner"])
        assert 0 < norm(jax.tree.map(np.subtract, stepped, params.learner)) < 1


def test_throughput_writes_its_table_and_plot(tmp_path):
    flags = [
        "--models=maml",
        "--sweeps=batch",
        "--batches=2",
        "--torch=",
        "--seconds=0.01",
        f"--output={tmp_path}",
    ]
    assert "tasks_per_second" in finish(start([sys.executable, "-m", "benchmarks.throughput", *flags]))
    (case,) = json.loads((tmp_path / "throughput.json").read_text())["cases"]
    assert case["batch"] == 2 and case["matrix_share"] > 0
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")
