"""Writing the rank's file, which `recorder` owns. Any thread may write, also from a signal handler."""
