"""Rules for a job that runs, but slowly or wrongly. They read the digests, and need no details."""
