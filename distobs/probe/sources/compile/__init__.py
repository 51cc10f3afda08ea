"""Compilations by torch.compile: their metrics, spans and report. Its hooks run on any thread that compiles."""
