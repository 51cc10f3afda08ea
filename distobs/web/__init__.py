"""The HTTP server: access rules, limits on clients, pages and API. `registry` lists all that it serves.

It owns its sockets and no state of the job. All of it runs on the event loop of an agent or of `distobs serve`.
"""
