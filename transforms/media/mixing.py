"""Mix audio channels down to one."""

from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.jit import kernel

_Shorts = Annotated[NDArray[np.int16], numba.types.Array(numba.int16, 1, "C", readonly=True)]
_OutFloats = Annotated[NDArray[np.float32], numba.types.Array(numba.float32, 1, "C")]


def mix(channels: NDArray[Any]) -> NDArray[np.float32]:
    """Return the mean of the channels, with 16-bit samples scaled to [-1, 1]. `mean(axis=1)` is many times slower."""
    is_pcm = channels.dtype == np.int16
    if is_pcm and channels.shape[1] <= 2:
        _mix_mono_or_stereo(channels.ravel(), mixed := np.empty(len(channels), np.float32))
        return mixed
    # float32 holds a sum of up to 512 such channels exactly.
    total: NDArray[Any] = channels[:, 0].astype(np.float32 if is_pcm else np.float64)
    for channel in channels.T[1:]:
        total += channel
    total /= channels.shape[1] * (32768 if is_pcm else 1)
    return total.astype(np.float32, copy=False)


@kernel
def _mix_mono_or_stereo(samples: _Shorts, mixed: _OutFloats) -> None:
    if len(samples) == len(mixed):
        for index in range(len(mixed)):
            mixed[index] = np.float32(samples[index]) / np.float32(32768)
    else:
        for index in range(len(mixed)):
            mixed[index] = (np.float32(samples[2 * index]) + np.float32(samples[2 * index + 1])) / np.float32(65536)
