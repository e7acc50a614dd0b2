"""The benchmark's compiled PyTorch step does the work of the plain one."""

import types

import jax
import numpy as np
import pytest

from ebml_jax.data.base import Sizes
from ebml_jax.inference.method import Method
from ebml_jax.training.settings import Optimizer, Training
from tests.by_hand import random_params
from tests.small import assert_close, random_task, small_learner


def test_the_traced_step_draws_new_tasks_and_gives_the_loss_gradients_and_updates_of_vmap(monkeypatch):
    torch = pytest.importorskip("torch", reason="needs the extra `benchmark`")
    from benchmarks.pytorch.training import TorchTrainer

    # Inductor would take a minute, so each traced graph runs as it is.
    graphs = []
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graphs.append(graph) or graph)
    method, settings = Method(small_learner("maml")), Training(batch_size=2, learner=Optimizer(rate=1.0))
    params = jax.tree.map(np.float32, random_params(method.init, random_task()))
    source = types.SimpleNamespace(sizes=Sizes(shots=3, min_shots=2, queries=2), noise=0.1)

    def run(form):
        trainer, fresh = (TorchTrainer(method, source, settings, params, form) for _ in range(2))

        def loss(params):
            return torch.func.vmap(trainer.twin.loss, (None, 0, 0))(params, *trainer.draw()).mean()

        def step():
            trainer.step()
            results = [trainer.call(function, trainer.params) for function in (loss, trainer.chunk_gradient)]
            return jax.tree.map(lambda leaf: leaf.numpy().copy(), (*results, trainer.params))

        # Tracing runs each function once more, so the forms are compared from a new start after it.
        step()
        trainer.params, trainer.moments = fresh.params, fresh.moments
        torch.manual_seed(0)
        return step(), step()

    first, second = run("compile")
    assert [isinstance(graph, torch.fx.GraphModule) for graph in graphs] == [True] * 3
    assert_close((first, second), run("vmap"), 1e-5)
    assert abs(second[0] - first[0]) > 0.01
