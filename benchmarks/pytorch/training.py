"""Training steps in three forms: a loop over tasks, `torch.func.vmap`, and that under `torch.compile`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from benchmarks.pytorch import layers, tasks
from benchmarks.pytorch.ebml_cnp import EnergyTwin
from benchmarks.pytorch.layers import Episode, Tree
from benchmarks.pytorch.maml import MAMLTwin, STMAMLTwin
from ebml_jax.energy.ebml import Params
from ebml_jax.inference.method import EnergyMethod, Method
from ebml_jax.training.settings import NARROWEST_MUON_MATRIX, NEWTON_SCHULZ_STEPS, Optimizer, Training

NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
CPU_CHUNK = 256
"""Larger batches accumulate their gradient over chunks, as ebml-jax does."""


class TorchTrainer:
    """`form` is "loop", "vmap" or "compile". `params` are ebml-jax's, and are copied."""

    def __init__(self, method: Method, source: Any, settings: Training, params: Params, form: str) -> None:
        self.source, self.settings, self.form = source, settings, form
        self.twin = _twin(method, source, form)
        self.params = pytree.tree_map(
            lambda leaf: torch.tensor(np.asarray(leaf), requires_grad=form == "loop"),
            {name: group for name, group in params._asdict().items() if group},
        )
        self.draw_tasks = tasks.draw_sinusoids if isinstance(method, EnergyMethod) else tasks.draw_curves
        self.moments = {
            name: [[torch.zeros_like(leaf) for leaf in pytree.tree_leaves(group)] for _ in range(2)]
            for name, group in self.params.items()
        }
        self.chunks = -(
            -settings.batch_size // (settings.batch_size if torch.cuda.is_available() else CPU_CHUNK)
        )
        self.programs: dict[str, Callable[..., Any]] = {}

    def draw(self) -> tuple[Episode, Tree]:
        count = -(-self.settings.batch_size // self.chunks)
        noise = {
            name: (torch.rand if name == "uniform" else torch.randn)(count, *shape)
            for name, shape in self.twin.noise_shapes().items()
        }
        return self.draw_tasks(self.source, count), noise

    def gradient(self, params: Tree, batch: Episode, noise: Tree) -> tuple[Tree, Tensor]:
        """The gradient of the batch's mean loss, and that loss."""
        if self.form != "loop":
            each = torch.func.vmap(self.twin.loss, (None, 0, 0))
            return torch.func.grad_and_value(lambda params: each(params, batch, noise).mean())(params)
        rows = (
            pytree.tree_map(lambda part, row=row: part[row], (batch, noise)) for row in range(len(batch.x))
        )
        loss = torch.stack([self.twin.loss(params, *row) for row in rows]).mean()
        leaves, structure = pytree.tree_flatten(params)
        return pytree.tree_unflatten(torch.autograd.grad(loss, leaves), structure), loss

    def chunk_gradient(self, params: Tree) -> list[Tensor]:
        return pytree.tree_leaves(self.gradient(params, *self.draw())[0])

    def update(self, params: Tree, moments: Tree, slopes: list[Tensor]) -> None:
        gradient = pytree.tree_unflatten(slopes, pytree.tree_structure(params))
        with torch.no_grad():
            for name, group in params.items():
                leaves, own = pytree.tree_leaves(group), pytree.tree_leaves(gradient[name])
                _optimise(getattr(self.settings, name), leaves, own, *moments[name])

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.form != "compile":
            return function(*arguments)
        if function.__name__ not in self.programs:
            # Tracing first hands the compiler one graph, nested gradients included.
            graph = make_fx(lambda *given: function(*given))(*arguments)
            self.programs[function.__name__] = torch.compile(graph, dynamic=False)
        return self.programs[function.__name__](*arguments)

    def step(self) -> None:
        slopes = self.call(self.chunk_gradient, self.params)
        for done in range(1, self.chunks):
            torch._foreach_lerp_(slopes, self.call(self.chunk_gradient, self.params), 1 / (done + 1))
        self.call(self.update, self.params, self.moments, slopes)


def _twin(method: Method, source: Any, form: str) -> EnergyTwin | MAMLTwin:
    gradient = layers.autograd_gradient if form == "loop" else layers.functional_gradient
    learner: Any = method.learner
    if isinstance(method, EnergyMethod):
        return EnergyTwin(learner, method.ebml, source.sizes.shots, source.sizes.points, gradient)
    return (STMAMLTwin if learner.stochastic else MAMLTwin)(learner, source.sizes.shots, gradient)


def _optimise(
    settings: Optimizer, leaves: list[Tensor], slopes: list[Tensor], first: list[Tensor], second: list[Tensor]
) -> None:
    """The arithmetic of clipping, Adam and Muon, in a form that compiles. It leaves out bias correction."""
    norm = torch.stack(torch._foreach_norm(slopes)).norm()
    slopes = list(torch._foreach_mul(slopes, settings.clip / norm.clamp(min=settings.clip)))
    torch._foreach_lerp_(first, slopes, 0.1)
    torch._foreach_lerp_(second, torch._foreach_mul(slopes, slopes), 0.01)
    directions = list(torch._foreach_div(first, torch._foreach_add(torch._foreach_sqrt(second), 1e-8)))
    for index, leaf in enumerate(leaves):
        if settings.kind == "muon" and leaf.ndim == 2 and min(leaf.shape) >= NARROWEST_MUON_MATRIX:
            directions[index] = 0.2 * max(leaf.shape) ** 0.5 * _orthogonal(first[index])
    torch._foreach_add_(leaves, directions, alpha=-0.01 * settings.rate)  # So small a rate needs no warm-up.


def _orthogonal(matrix: Tensor) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-8)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(
            x,
            torch.addmm(gram, gram, gram, beta=NEWTON_SCHULZ[1], alpha=NEWTON_SCHULZ[2]),
            x,
            beta=NEWTON_SCHULZ[0],
        )
    return x.T if tall else x
