"""Plain data about where a run's time went: a rank's ledger, the stored record, and the report."""
