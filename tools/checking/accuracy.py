"""What narrow formats cost: how far a chip's results are from the unquantised model's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npucc.tools.checking.compare import is_floating


def accuracy(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> dict[str, Any] | None:
    """Give the signal to noise of all floating results, and how the first one's maxima agree."""
    pairs = [
        (np.atleast_1d(a).astype(np.float64), np.atleast_1d(b[*map(slice, a.shape)]).astype(float))
        for a, b in zip(got, want, strict=True)
        if is_floating(a) and a.size
    ]
    if not pairs:
        return None
    with np.errstate(all="ignore"):
        signal = sum(np.square(b[np.isfinite(b)]).sum() for _, b in pairs)
        noise = sum(np.square((a - b)[np.isfinite(b)]).sum() for a, b in pairs)
        snr_db = float(np.nan_to_num(10 * np.log10(signal / noise), nan=-999, neginf=-999))
    agrees = pairs[0][0].argmax(-1) == pairs[0][1].argmax(-1)
    return {
        "snr_db": snr_db if noise else None,
        "top_choice_agreement": float(np.mean(agrees)),
        "choices": int(np.size(agrees)),
    }
