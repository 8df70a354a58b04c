"""The building blocks of the layer, one operation a module."""
