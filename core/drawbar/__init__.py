"""Drawbar trains PyTorch models. Its public names are listed in `__init__.pyi`.

They load on first use, so importing this package does not import torch.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
