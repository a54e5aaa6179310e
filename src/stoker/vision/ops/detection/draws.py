"""Random numbers for operators that draw in Python."""

import numpy as np
from numpy.typing import NDArray

from stoker.kernels.randomness import derive_each


def uniforms(key: int, count: int) -> NDArray[np.float64]:
    """Return the first draws of a key, uniform in [0, 1). They are those of the kernels' `uniform`."""
    return (derive_each(np.full(count, key, np.uint64), np.arange(count)) >> np.uint64(11)) * 2.0**-53
