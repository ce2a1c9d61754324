"""Splits layers over the ranks that share a batch.

Split weights are DTensors on the mesh, and activations stay plain tensors. The backward pass treats the loss as the
mean of those ranks' losses, and differentiates each collective as it is. So a whole parameter's gradient is the sum of
theirs, whatever the model does between its split layers.
"""

from drawbar_distributed.tensor_parallel.splitter import ModelSplitter

__all__ = ["ModelSplitter"]
