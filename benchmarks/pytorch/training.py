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
from ebml_jax.method import Method
from ebml_jax.training.settings import NARROWEST_MUON_MATRIX, NEWTON_SCHULZ_STEPS, Optimizer, Training

NEWTON_SCHULZ = 3.4445, -4.775, 2.0315


class TorchTrainer:
    """`form` is "loop", "vmap" or "compile". `params` are ebml-jax's, and are copied."""

    def __init__(self, method: Method, source: Any, settings: Training, params: Params, form: str) -> None:
        self.source, self.settings, self.form = source, settings, form
        self.twin = _twin(method, source, form)
        self.params = pytree.tree_map(
            lambda leaf: torch.tensor(np.asarray(leaf), requires_grad=form == "loop"),
            {name: group for name, group in params._asdict().items() if group},
        )
        self.draw_tasks = tasks.draw_curves if method.ebml is None else tasks.draw_sinusoids
        self.moments = {
            name: [torch.zeros(2, *leaf.shape) for leaf in pytree.tree_leaves(group)]
            for name, group in self.params.items()
        }
        self.compiled: Callable[..., None] | None = None

    def draw(self) -> tuple[Episode, Tree]:
        count = self.settings.batch_size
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

    def update(self, params: Tree, moments: Tree, batch: Episode, noise: Tree) -> None:
        gradient, _ = self.gradient(params, batch, noise)
        with torch.no_grad():
            for name, group in params.items():
                leaves, slopes = pytree.tree_leaves(group), pytree.tree_leaves(gradient[name])
                _optimise(getattr(self.settings, name), leaves, slopes, moments[name])

    def step(self) -> None:
        arguments = self.params, self.moments, *self.draw()
        if self.form == "compile" and self.compiled is None:
            # Tracing first hands the compiler the whole step as one graph, nested gradients included.
            self.compiled = torch.compile(
                make_fx(lambda *given: self.update(*given))(*arguments), dynamic=False
            )
        (self.compiled or self.update)(*arguments)


def _twin(method: Method, source: Any, form: str) -> EnergyTwin | MAMLTwin:
    gradient = layers.autograd_gradient if form == "loop" else layers.functional_gradient
    learner: Any = method.learner
    if method.ebml is not None:
        return EnergyTwin(learner, method.ebml, source.sizes.shots, source.sizes.points, gradient)
    return (STMAMLTwin if learner.stochastic else MAMLTwin)(learner, source.sizes.shots, gradient)


def _optimise(settings: Optimizer, leaves: list[Tensor], slopes: list[Tensor], moments: list[Tensor]) -> None:
    """The arithmetic of clipping, Adam and Muon, in a form that compiles. It leaves out bias correction."""
    norm = torch.stack(torch._foreach_norm(slopes)).norm()
    slopes = list(torch._foreach_mul(slopes, settings.clip / norm.clamp(min=settings.clip)))
    for leaf, slope, moment in zip(leaves, slopes, moments, strict=True):
        first, second = moment[0], moment[1]
        if settings.kind == "muon" and leaf.ndim == 2 and min(leaf.shape) >= NARROWEST_MUON_MATRIX:
            direction = 0.2 * max(leaf.shape) ** 0.5 * _orthogonal(slope.lerp(first.lerp_(slope, 0.05), 0.95))
        else:
            direction = first.lerp_(slope, 0.1) / (second.lerp_(slope * slope, 0.01).sqrt() + 1e-8)
        leaf.sub_(direction, alpha=0.01 * settings.rate)  # So small a rate needs no warm-up.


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
