"""The papers' benchmarks, one source of tasks per file."""
