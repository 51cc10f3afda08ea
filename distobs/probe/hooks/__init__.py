"""What a hook needs in order to go unnoticed by the script and by torch.compile."""
