"""What the process writes: the job's stderr, its log, its state and periodic dumps. None of it blocks the event loop."""
