"""Benchmarks. A suite yields cells of measurements; report.py runs any suite and presents them."""
