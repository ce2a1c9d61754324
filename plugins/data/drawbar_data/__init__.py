"""Image folders and token files as sources for Drawbar."""

from drawbar_data.image_folder import ImageFolder
from drawbar_data.tokens import Tokens

__all__ = ["ImageFolder", "Tokens"]
