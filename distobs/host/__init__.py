"""This machine: its folders, processes, files and sockets."""
