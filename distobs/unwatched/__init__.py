"""Verdicts on jobs that were started without distobs."""
