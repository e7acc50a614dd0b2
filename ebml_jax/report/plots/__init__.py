"""Figures of what was measured on any model. Each function gives None where its figure does not apply."""
