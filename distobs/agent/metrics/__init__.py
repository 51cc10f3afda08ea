"""A node's metrics, read from its ranks' files, /proc and NVML at each scrape, on the agent's event loop."""
