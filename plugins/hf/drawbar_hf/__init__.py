"""Fine-tuning of transformers models: models, tokenized sources, losses, prediction and export."""

from drawbar_hf.completions import Completions
from drawbar_hf.dpo import DPOLoss
from drawbar_hf.exporting import export
from drawbar_hf.losses import ClassificationLoss, NextTokenLoss
from drawbar_hf.models import causal_lm, classifier
from drawbar_hf.predicting import classify, generate
from drawbar_hf.preferences import PreferenceSource
from drawbar_hf.sources import ClassSource, PromptSource, TextSource

__all__ = [
    "ClassSource",
    "ClassificationLoss",
    "Completions",
    "DPOLoss",
    "NextTokenLoss",
    "PreferenceSource",
    "PromptSource",
    "TextSource",
    "causal_lm",
    "classifier",
    "classify",
    "export",
    "generate",
]
