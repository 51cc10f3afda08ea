"""The sources that show whether a job learns: its updates, its batches and its gradients."""
