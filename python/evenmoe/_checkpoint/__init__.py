"""Reads released checkpoints: their files, model families and quantisation schemes."""
