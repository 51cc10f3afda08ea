"""Changes to a running job. The `Coordinator` gets the ranks to agree on a step; the other modules use it for one
action each. All of it runs on the aggregator's event loop.
"""
