"""Verdicts on jobs that were started without distobs, from their processes or dumps. Only commands use this."""
