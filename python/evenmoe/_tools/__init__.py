"""The command line, and the benchmarks and the planner that it runs."""
