"""The embedded engine: the transformers model, our attention, and a continuous-batching scheduler."""
