"""Gives every image the same spectrum, as Willenbockel et al. (2010) do to remove low-level cues."""

import numpy as np
from jaxtyping import UInt8

MEAN_GREY, CONTRAST = 128, 40
"""The mean and the standard deviation of the result's brightness, before it is clipped."""
NOISE_FLOOR = 0.1
"""An amplitude below this is mostly rounding, and is amplified no further."""


def with_natural_spectrum(pixels: UInt8[np.ndarray, "size size 3"]) -> UInt8[np.ndarray, "size size 3"]:
    """Scales each ring of frequencies f, so that the amplitude of the brightness falls as 1/f.

    Phases and orientations stay, and so do the shapes. A Fourier transform would count the jump between
    opposite borders as fine detail, so this takes the cosine transform.
    """
    from scipy.fft import dctn, idctn

    size, colour = len(pixels), pixels.mean((0, 1))
    waves = dctn(pixels - colour, axes=(0, 1), norm="ortho")
    half_cycles = np.hypot(*np.indices((size, size)))
    ring = np.ceil(half_cycles / 2).astype(int)
    counts = np.bincount(ring.ravel())
    amplitude = np.sqrt(np.bincount(ring.ravel(), waves.mean(-1).ravel() ** 2) / counts)
    wanted = np.append(0, 1 / np.arange(1, len(counts)))
    wanted *= CONTRAST * size / np.sqrt(counts @ wanted**2)
    gain = wanted / np.maximum(amplitude, NOISE_FLOOR)
    matched = idctn(waves * gain[ring, None], axes=(0, 1), norm="ortho")
    return np.rint(matched + colour - colour.mean() + MEAN_GREY).clip(0, 255).astype(np.uint8)
