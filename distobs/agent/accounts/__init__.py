"""Where each rank's time has gone: its ledger, and the lines that samples have found it at."""
