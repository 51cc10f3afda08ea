"""The parent process of a watched command: passes on signals and the status, and hears the agents. One thread."""
