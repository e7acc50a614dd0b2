"""Flax Linen modules. They know nothing of tasks."""
