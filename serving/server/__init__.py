"""The HTTP server of `clickcross serve`. It needs the serve extra.

`supervisor` opens the socket and runs the workers. In each `worker`, `app` reads a request in one of the `formats`,
and `batching` scores it with the model that `follower` holds.
"""
