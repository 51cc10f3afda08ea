"""The handlers that a rank serves to its agent."""
