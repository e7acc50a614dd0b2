"""EBML (Chen et al., 2023): two energies around any learner, which they see only through φ."""
