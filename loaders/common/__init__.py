"""What every other folder uses: errors, wording, progress and memory."""

from .errors import WeightliftError, warn
from .progress import Meter, Progress

__all__ = ["Meter", "Progress", "WeightliftError", "warn"]
