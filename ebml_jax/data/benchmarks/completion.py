"""Image completion: a task is one image, x a pixel's place and y its brightness (ST-MAML, section 4.3)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8

from ebml_jax.columns.inputs import Numeric
from ebml_jax.columns.schema import Schema
from ebml_jax.data.base import FewShotData, Sizes, Source, Splits, static
from ebml_jax.data.images.grey_sets import Images, read_image_set
from ebml_jax.data.rows import extents
from ebml_jax.errors import UserError, require_range
from ebml_jax.settings import Natural
from ebml_jax.task import Key, Task

FEWEST_IMAGES = 10
HELD_OUT_SHARE = 0.1
SPARE_DRAWS = 3
"""Support pixels are the first distinct ones among this many times as many draws."""


def _axis(name: str, length: int) -> Numeric:
    """Maps a row or column number into [-π/2, π/2], so that the lowest Fourier feature does not wrap."""
    return Numeric(name, center=(length - 1) / 2, scale=length / np.pi)


class PixelTasks(Source):
    """Picks a set of images with equal chance, then one of its images."""

    images: UInt8[Array | np.ndarray, "images height width"]
    starts: Int[Array | np.ndarray, " sets"]
    lengths: Int[Array | np.ndarray, " sets"]
    sizes: Sizes = static()
    whole: bool = static()
    """Query every pixel, in order, and not `sizes.queries` at random."""
    max_shift: int = static(default=0)

    def sample(self, key: Key) -> Task:
        choice_key, support_key, query_key, size_key = jax.random.split(key, 4)
        which_set, which_image, down, across = jax.random.uniform(choice_key, (4,))
        family = (which_set * len(self.starts)).astype(int)
        start, length = jnp.asarray(self.starts)[family], jnp.asarray(self.lengths)[family]
        image = start + jnp.minimum((which_image * length).astype(int), length - 1)

        _, height, width = self.images.shape
        support = _distinct(support_key, self.sizes.shots, height * width)
        if self.whole:
            query = jnp.arange(height * width)
        else:
            query = (jax.random.uniform(query_key, (self.sizes.queries,)) * height * width).astype(int)
        rows, columns = jnp.divmod(jnp.concatenate([support, query]), width)
        row_shift, column_shift = jnp.round((2 * jnp.stack([down, across]) - 1) * self.max_shift).astype(int)
        source = jnp.clip(rows + row_shift, 0, height - 1), jnp.clip(columns + column_shift, 0, width - 1)
        y = jnp.asarray(self.images)[image, *source][:, None] / 255
        axes = (rows, _axis("row", height)), (columns, _axis("column", width))
        x = jnp.stack([(places - axis.center) / axis.scale for places, axis in axes], axis=-1)
        return self.sizes.task(size_key, x, y, family, image)


def _distinct(key: Key, count: int, limit: int) -> Int[Array, " count"]:
    """`count` numbers below `limit`, without replacement."""
    if limit < 8 * count or count > 128:
        return jax.random.permutation(key, limit)[:count]
    # Far cheaper than sorting all pixels, and there is no real chance of too few distinct draws.
    draws = (jax.random.uniform(key, (SPARE_DRAWS * count + 8,)) * limit).astype(int)
    new = ~jnp.tril(draws[:, None] == draws, -1).any(-1)
    return jnp.where(new & (jnp.cumsum(new) == jnp.arange(1, count + 1)[:, None]), draws, 0).sum(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion(FewShotData):
    """Sets of grey images of one size. Held-out tasks query every pixel.

    A set's own test file gives its test images. If it has only one file, a tenth of that is held out.
    A tenth of the rest is held out for validation.

    Attributes:
        path: The folder that holds the sets.
        sets: Their folder names, or `tfds:<name>` for a prepared TFDS data set.
        split_seed: Decides which images are held out; `seed` does not.
        max_shift: Training images are moved by up to this many pixels.
    """

    shots: int = 40
    queries: int = 128
    path: str = ""
    sets: tuple[str, ...] = ("mnist", "fashion-mnist", "kmnist")
    split_seed: Natural = 0
    max_shift: Natural = 0

    likelihoods = ("bernoulli", "gaussian")
    unread_keys = ("data.test_queries",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.sets:
            raise UserError("data.sets is empty; name at least one set of images, such as ('mnist',).")

    def split(self, name: str) -> tuple[Images, Images, Images]:
        """A set's training, validation and test images."""
        images, *test = (part for part in read_image_set(name, self.path) if part is not None)
        if len(images) < FEWEST_IMAGES:
            raise UserError(f"The set {name} has {len(images)} images; at least {FEWEST_IMAGES} are needed.")
        images = np.random.default_rng(self.split_seed).permutation(images)
        if not test:
            *test, images = np.split(images, [round(HELD_OUT_SHARE * len(images))])
        validation, train = np.split(images, [round(HELD_OUT_SHARE * len(images))])
        return train, validation, test[0]

    def load(self) -> Splits:
        sets = {name: self.split(name) for name in self.sets}
        shapes = sorted({part.shape[1:] for parts in sets.values() for part in parts})
        if len(shapes) > 1:
            raise UserError(f"The images have different sizes, {shapes}; choose data.sets of one size.")
        height, width = shape = shapes.pop()
        require_range("data", 1, height * width, shots=self.shots)

        def tasks(parts: tuple[Images, ...], training: bool) -> PixelTasks:
            sizes, shift = self.sizes(training), self.max_shift if training else 0
            starts, lengths = extents(parts)
            return PixelTasks(np.concatenate(parts), starts, lengths, sizes, not training, shift)

        train, validation, test = map(tasks, zip(*sets.values(), strict=True), (True, False, False))
        counts = "{}: {:,} training, {:,} validation and {:,} test images."
        notes = tuple(counts.format(name, *map(len, parts)) for name, parts in sets.items())
        schema = Schema((_axis("row", height), _axis("column", width)), (Numeric("brightness"),))
        return Splits(train, validation, test, schema, families=tuple(sets), notes=notes, image_shape=shape)
