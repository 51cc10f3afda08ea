"""Compilations by torch.compile."""
