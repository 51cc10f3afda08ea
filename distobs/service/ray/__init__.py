"""A Ray job as a whole: the relay beside its driver, and each agent's connection to that."""
