"""A Ray job as a whole: the hub beside its driver, and each agent's connection to that."""
