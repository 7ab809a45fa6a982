"""Ways of saving memory side by side, as in `abnkit compare`."""

from abnkit.lab.compare.comparing import compare

__all__ = ["compare"]
