"""The pages of torch.distributed.debug that show what torch itself records."""
