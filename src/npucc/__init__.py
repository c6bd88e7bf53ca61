"""npucc: a compiler and simulator for NPUs."""

from npucc.errors import Error

__version__ = "0.1.0"
__all__ = ["Error", "__version__"]
