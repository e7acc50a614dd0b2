"""EBML-CNP at test time, on a batch of support sets: its OOD scores, and adaptation by Eq. 11."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.pytorch import layers
from benchmarks.pytorch.ebml_cnp import data_coordinates, whiten_latent
from benchmarks.pytorch.forms import in_form
from benchmarks.pytorch.layers import Episode, Tree, masked_mean, mlp
from ebml_jax.inference.method import EnergyMethod

ADAM_DECAY = 0.9
"""Of both moments."""


class Solution(NamedTuple):
    latent: Tensor
    film: list[tuple[Tensor, Tensor]]
    warp: tuple[Tensor, Tensor, Tensor, Tensor]
    """The log scale and the shift of x, and those of y."""


class Search(NamedTuple):
    """Adam's state, with a row for each task."""

    step: Tensor
    point: Tensor
    first: Tensor
    second: Tensor
    best: Tensor
    lowest: Tensor


class TorchScorer:
    def __init__(self, method: EnergyMethod, form: str) -> None:
        self.method = method
        self.run_scores = in_form(form, torch.func.vmap(self.scores, (None, 0)))

    def __call__(self, params: Tree, support: Episode) -> dict[str, Tensor]:
        return self.run_scores(params, support)

    def scores(self, params: Tree, support: Episode) -> dict[str, Tensor]:
        x, y, mask = support
        latent = layers.encode_set(params["learner"]["encoder"], x, y, mask)
        outputs = mlp(params["learner"]["decoder"], x, latent)
        mean, std = layers.gaussian(self.method.learner.likelihood, outputs)
        nll = layers.gaussian_nll(mean, std, y)
        data = nll + mlp(params["data_energy"]["network"], data_coordinates(x, y, mean, std), latent)[:, 0]
        base, learned = _prior_energies(params["prior_energy"], latent)
        prior = self.method.ebml.prior_weight * (base + learned)
        return {
            "std": masked_mean(std.mean(-1), mask),
            "snll": masked_mean(nll, mask),
            "gaussian_prior": (nll * mask).sum() + base,
            "data_energy": masked_mean(data, mask),
            "prior_energy": prior,
            "energy_sum": (data * mask).sum() + prior,
        }


class TorchAdapter:
    """Adam on one flat ζ for each task, with one input and one target. One step is compiled, not the loop."""

    def __init__(self, method: EnergyMethod, form: str, margin: float = 0.0) -> None:
        self.likelihood, self.rule, self.margin = method.learner.likelihood, method.adaptation, margin
        self.run_step = in_form(form, self.step)
        self.run_solve = in_form(form, torch.func.vmap(self.solve, (None, 0, 0)))

    def __call__(self, params: Tree, support: Episode) -> Solution:
        count, size = len(support.x), sum(_part_sizes(params))
        point, first, second, best = (torch.zeros(count, size) for _ in range(4))
        search = Search(torch.zeros(()), point, first, second, best, torch.full((count,), math.inf))
        for _ in range(self.rule.steps + 1):  # The last turn only judges the last point.
            search = self.run_step(params, support, search)
        return self.run_solve(params, support, search.best)

    def solve(self, params: Tree, support: Episode, variables: Tensor) -> Solution:
        offset, *film, x_warp, y_warp = variables.split(_part_sizes(params))
        x_log_scale, x_shift = (self.rule.input_scale * x_warp).chunk(2)
        y_log_scale, y_shift = (self.rule.target_scale * y_warp).chunk(2)
        x, y = support.x * x_log_scale.exp() + x_shift, (support.y - y_shift) * (-y_log_scale).exp()
        latent = layers.encode_set(params["learner"]["encoder"], x, y, support.mask)
        pairs = [(self.rule.weight_scale * layer).chunk(2) for layer in film]
        return Solution(
            latent + self.rule.latent_scale * offset,
            [(scale, shift) for scale, shift in pairs],
            (x_log_scale, x_shift, y_log_scale, y_shift),
        )

    def objective(self, params: Tree, support: Episode, variables: Tensor) -> Tensor:
        latent, film, (x_log_scale, x_shift, y_log_scale, y_shift) = self.solve(params, support, variables)
        outputs = mlp(
            params["learner"]["decoder"], support.x * x_log_scale.exp() + x_shift, latent, film=film
        )
        mean, std = layers.gaussian(self.likelihood, outputs)
        nll = layers.gaussian_nll(mean * y_log_scale.exp() + y_shift, std * y_log_scale.exp(), support.y)
        base, learned = _prior_energies(params["prior_energy"], latent)
        excess = self.rule.prior_weight * (base + learned - self.margin).relu()
        return (nll * support.mask).sum() + excess + 0.5 * self.rule.decay * variables.square().sum()

    def step(self, params: Tree, support: Episode, search: Search) -> Search:
        point = search.point.detach().requires_grad_()
        values = torch.func.vmap(self.objective, (None, 0, 0))(params, support, point)
        (slope,) = torch.autograd.grad(values.sum(), point)
        better = values < search.lowest
        best = torch.where(better[:, None], search.point, search.best)
        lowest = torch.where(better, values.detach(), search.lowest)
        first = search.first.lerp(slope, 1 - ADAM_DECAY)
        second = search.second.lerp(slope.square(), 1 - ADAM_DECAY)
        correction = 1 - ADAM_DECAY ** (search.step + 1)
        direction = first / correction / ((second / correction).sqrt() + 1e-8)
        rate = self.rule.rate * 0.5 * (1 + (math.pi * search.step / self.rule.steps).cos())
        return Search(search.step + 1, search.point - rate * direction, first, second, best, lowest)


def _part_sizes(params: Tree) -> list[int]:
    """Of ζ: the offset of φ, each hidden layer's FiLM, and the warps of x and of y."""
    decoder = params["learner"]["decoder"]
    widths = [len(layer["bias"]) for name, layer in decoder.items() if name.startswith("layer_")]
    return [len(params["prior_energy"]["mean"]), *(2 * width for width in widths), 2, 2]


def _prior_energies(params: Tree, latent: Tensor) -> tuple[Tensor, Tensor]:
    """The Gaussian base of E_λ, and its learned part."""
    white, base = whiten_latent(params, latent)
    return base, mlp(params["network"], white)[0]
