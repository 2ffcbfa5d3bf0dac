"""The HTTP and WebSocket API. `routing.py` says how to add a route."""
