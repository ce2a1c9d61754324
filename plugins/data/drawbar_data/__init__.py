"""Samplers, image folders and token files for Drawbar."""

from drawbar_data.buckets import Buckets
from drawbar_data.image_folder import ImageFolder
from drawbar_data.tokens import Tokens
from drawbar_data.weighted import Balanced, Weighted

__all__ = ["Balanced", "Buckets", "ImageFolder", "Tokens", "Weighted"]
