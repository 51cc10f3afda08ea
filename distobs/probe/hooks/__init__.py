"""What a hook needs in order to go unnoticed by the script and by torch.compile.

These run on whichever thread calls the hook, and a signal handler or the garbage collector may re-enter them.
"""
