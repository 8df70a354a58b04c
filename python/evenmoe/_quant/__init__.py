"""Quantised tensors. Tools may use the table of formats."""

from evenmoe._quant.formats import FORMATS
from evenmoe._quant.tensor import name_of

__all__ = ["FORMATS", "name_of"]
