"""Adapts PyTorch to the core: op registration, DLPack, streams and autograd."""
