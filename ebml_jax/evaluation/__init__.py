"""Evaluation on held-out tasks: metrics, plots and the report."""
