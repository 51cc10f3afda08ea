"""The whole job's metrics: the nodes' series joined, and the job's own. It keeps no state."""
