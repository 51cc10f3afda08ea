"""Metrics, spans and logs in the formats that other systems read: Prometheus's text, OTLP and trace files.

It runs on the event loop of an agent or of `distobs serve`. Only OTLP's outboxes have threads of their own.
"""
