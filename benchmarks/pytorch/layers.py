"""The networks and distributions that the models share, as functions of parameter trees."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from ebml_jax.distributions import Likelihood

Tree = Any
Gradient = Callable[[Callable[[Tree], Tensor], Tree], Tree]
"""(function, point) → the function's gradient there."""

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Episode(NamedTuple):
    """A task's support points, then its queries. Only support points may be masked."""

    x: Tensor
    y: Tensor
    mask: Tensor


def functional_gradient(function: Callable[[Tree], Tensor], point: Tree) -> Tree:
    return torch.func.grad(function)(point)


def autograd_gradient(function: Callable[[Tree], Tensor], point: Tree) -> Tree:
    """Cheaper than `torch.func.grad` for one task, but it cannot be batched."""
    leaves, structure = pytree.tree_flatten(point)
    second_order = leaves[0].requires_grad
    leaves = leaves if second_order else [leaf.detach().requires_grad_() for leaf in leaves]
    value = function(pytree.tree_unflatten(leaves, structure))
    return pytree.tree_unflatten(torch.autograd.grad(value, leaves, create_graph=second_order), structure)


def detached(tree: Tree) -> Tree:
    return {name: detached(part) for name, part in tree.items()} if isinstance(tree, dict) else tree.detach()


def dense(params: Tree, x: Tensor) -> Tensor:
    return x @ params["kernel"] + params["bias"]


def mlp(params: Tree, x: Tensor, context: Tensor | None = None, context_layer: int = 0) -> Tensor:
    for index in range(sum(name.startswith("layer_") for name in params)):
        x = dense(params[f"layer_{index}"], x)
        if context is not None and index == context_layer:
            x = x + context @ params["context"]["kernel"]
        x = F.silu(x)
    return dense(params["output"], x) if "output" in params else x


def encode_set(params: Tree, x: Tensor, y: Tensor, subsets: Tensor) -> Tensor:
    features = mlp(params["point"], torch.cat([x, y], -1)) * (1 + dense(params["product"], y))
    size = subsets.sum(-1, keepdim=True)
    return mlp(params["set"], torch.cat([(subsets / size) @ features, size.rsqrt()], -1))


def gaussian(likelihood: Likelihood, outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, raw_std = outputs.chunk(2, -1)
    return mean, likelihood.min_std + F.softplus(raw_std)


def training_loss(likelihood: Likelihood, mean: Tensor, std: Tensor, y: Tensor) -> Tensor:
    nll = (0.5 * ((y - mean) / std) ** 2 + std.log() + HALF_LOG_TWO_PI).sum(-1)
    if not likelihood.beta:
        return nll
    return nll.detach() + (std.detach() ** 2).mean(-1) ** likelihood.beta * (nll - nll.detach())


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum()
