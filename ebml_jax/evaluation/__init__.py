"""Evaluation on held-out tasks: what is measured on each, and metrics over many."""
