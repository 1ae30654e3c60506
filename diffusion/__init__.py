"""Train diffusion models and sample them fast, in JAX."""

import lazy_loader

__version__ = "0.1.0"
# The public names are in __init__.pyi. They load on first use, so that --help needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
