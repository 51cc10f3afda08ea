"""The handlers that a rank serves to its agent, with their servers. They run on hidden threads."""
