"""`Span`: what is known of a tensor's range, beyond what calibration sees of it.

Calibration runs in float. It sees neither the rows that a mask will leave, nor how far rounding
will move the values inside a rewrite.
"""

import math
from dataclasses import dataclass

NO_WEIGHT = 16.0
"""A score that is this far below another has less than half a step of its weight, in 16 bits."""


@dataclass(frozen=True)
class Span:
    low: float = 0.0
    high: float = 0.0
    """The range takes in these two, whatever is seen."""
    room: float = 1.0
    """What is seen is widened by this factor."""
    times_operand: float = 0.0
    """It takes in this multiple of the range of its operator's first operand."""
    reach: float = 0.0
    """It may grow this large. The range follows while its least value keeps two steps."""
    rough: float = 0.0
    """For a factor whose rounding cancels: it saturates at this many times its least value, or
    sooner if that would be left with only a few steps."""
    is_for_masks: bool = False
    """Whether it holds only in a softmax whose mask differs from call to call."""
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
        if self.rough:
            most = least * min(self.rough, steps / 8)
            low, high = max(low, -most), min(high, most)
        if self.masked_terms:  # So far below the others, they all weigh less than half a step.
            low -= math.log(2 * steps * self.masked_terms)
        return low, high
