"""Quantised tensors."""

from evenmoe._quant.formats import FORMATS

__all__ = ["FORMATS"]
