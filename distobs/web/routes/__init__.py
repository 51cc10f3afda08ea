"""The routes that are no page: the JSON API, the metrics, calls of worker handlers and the agents' links."""
