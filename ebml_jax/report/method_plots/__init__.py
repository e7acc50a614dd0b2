"""Figures that look into a trained method. Each function gives None where its figure does not apply."""
