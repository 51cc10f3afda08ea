"""The run's books: where the job's time has gone, attempt by attempt, and the record that keeps it."""
