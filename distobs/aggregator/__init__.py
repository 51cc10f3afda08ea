"""What a process knows and does about a job, all reached from `job.Job`. It runs on the event loop."""
