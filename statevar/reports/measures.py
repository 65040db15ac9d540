"""Statistics of one array, and of the change between two, in little memory beside them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

#: The columns that need the values.
MEASURES = ("mean_dense", "mean", "std", "min", "max", "zeros", "nans", "infs")

#: Values that are widened at a time. They stay in the processor's cache.
_BLOCK = 1 << 16


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive runs of the values, in the widest dtype of their kind."""
    wide: Any = np.uint64 if array.dtype == np.uint64 else np.int64
    if jnp.issubdtype(array.dtype, jnp.inexact):
        wide = np.complex128 if np.iscomplexobj(array) else np.float64
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _BLOCK):
        yield flat[start : start + _BLOCK].astype(wide)


class _Moments(NamedTuple):
    """Of finite values, in units of `scale`, so that squaring a float64 stays in range."""

    size: int
    scale: float
    mean: Any
    mean_abs: float
    variance: float


def _moments(values: np.ndarray, largest: float) -> _Moments:
    scale = 1.0
    if not 1e-100 < largest < 1e100:
        scale = math.ldexp(1.0, max(math.frexp(min(largest, 1e308))[1] - 1, -1000))
        values = values / scale
    mean = values.mean()
    variance = np.square(np.abs(values - mean)).mean()
    scale = scale if largest else 0.0
    return _Moments(values.size, scale, mean, np.abs(values).mean(), variance)


def _combined(parts: list[_Moments]) -> _Moments:
    sizes, scales, means, means_abs, variances = map(np.array, zip(*parts, strict=True))
    scale = float(scales.max())
    weights, units = sizes / sizes.sum(), scales / (scale or 1.0)
    means = means * units
    mean = means[0] + weights @ (means - means[0])  # exact for a constant array
    variance = weights @ (variances * units**2 + np.abs(means - mean) ** 2)
    mean_abs = weights @ (means_abs * units)
    return _Moments(int(sizes.sum()), scale, mean.item(), float(mean_abs), float(variance))


@np.errstate(all="ignore")
def measure(array: np.ndarray) -> dict[str, Any]:
    """The `MEASURES` of an array. NaNs and infinities are counted, and left out of the rest."""
    parts, extremes = [], []
    zeros = nans = infs = 0
    for block in _blocks(array):
        zeros += int(np.count_nonzero(block == 0))
        finite = np.isfinite(block)
        if not finite.all():
            found = int(np.count_nonzero(np.isnan(block)))
            nans, infs = nans + found, infs + int(np.count_nonzero(~finite)) - found
            block = block[finite]
        if block.size:
            ordered = np.abs(block) if np.iscomplexobj(block) else block
            low, high = ordered.min().item(), ordered.max().item()
            extremes += [low, high]
            values = block.astype(np.result_type(block, np.float64), copy=False)
            parts.append(_moments(values, max(-low, high)))
    row: dict[str, Any] = dict.fromkeys(MEASURES, math.nan if array.size else None)
    row |= {"zeros": zeros / array.size if array.size else None, "nans": nans, "infs": infs}
    if parts:
        _, scale, mean, mean_abs, variance = _combined(parts)
        row |= {"mean_dense": mean_abs * scale, "mean": mean * scale}
        row |= {"std": math.sqrt(variance) * scale, "min": min(extremes), "max": max(extremes)}
    return row


@np.errstate(all="ignore")
def measure_change(old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
    """How two arrays of one shape differ. A NaN equals a NaN, and is infinitely far from the rest.

    Gives the number of values that differ, the largest and the mean absolute difference, and
    `relative`: the sum of the absolute differences over the sum of the old finite magnitudes.
    """
    differing, largest, total, magnitude = 0, 0.0, 0.0, 0.0
    for a, b in zip(_blocks(old), _blocks(new), strict=True):
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        magnitude += float(np.abs(a[np.isfinite(a)] * 1.0).sum())
        if differs.any():
            distances = _distances(a[differs], b[differs])
            differing += distances.size
            largest, total = max(largest, float(distances.max())), total + float(distances.sum())
    return {
        "differing": differing,
        "max_abs": largest,
        "mean_abs": total / max(old.size, 1),
        "relative": total / magnitude if magnitude else math.inf if total else 0.0,
    }


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # float64 would round neighbours together
        return (np.maximum(a, b) - np.minimum(a, b)).view(np.uint64).astype(np.float64)
    distances = np.abs(a - b)
    return np.where(np.isnan(distances), np.inf, distances)
