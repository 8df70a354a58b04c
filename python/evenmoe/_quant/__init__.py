"""Quantised tensors. Tools may use the table of formats."""

from evenmoe._quant.formats import FORMATS

__all__ = ["FORMATS"]
