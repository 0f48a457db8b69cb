"""`Span`: what is known of a tensor's range, beyond what calibration sees of it.

Calibration runs in float. It sees neither the rows that a mask will leave, nor how far rounding
will move the values inside a rewrite.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    low: float = 0.0
    high: float = 0.0
    """The range takes in these two, whatever is seen."""
    room: float = 1.0
    """What is seen is widened by this factor."""
    reach: float = 0.0
    """It may grow this large. The range follows while its least value keeps two steps."""
    is_rough: bool = False
    """Whether its rounding cancels. It then saturates where its least value would vanish."""
    masked_terms: int = 0
    """For a softmax's scores, how many a mask may send to the least integer."""

    def applied(self, low: float, high: float, least: float, steps: int) -> tuple[float, float]:
        """Return the range for a tensor that was seen between `low` and `high`.

        Args:
            least: The smallest magnitude seen, but for 0.
            steps: How many its integers have.
        """
        low, high = min(low * self.room, self.low), max(high * self.room, self.high)
        high = max(high, min(self.reach, least * steps / 2))
        if self.is_rough:
            low, high = max(low, -least * steps / 8), min(high, least * steps / 8)
        if self.masked_terms:  # So far below the others, they all weigh less than half a step.
            low -= math.log(2 * steps * self.masked_terms)
        return low, high
