"""What several rules work out from a snapshot."""
