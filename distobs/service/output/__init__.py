"""What the process writes: the job's stderr, its log, its state and periodic dumps. The event loop calls it."""
