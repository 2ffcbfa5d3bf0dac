"""The bridge carries Zeek's requests to the controller, and the outcomes back.

It makes no decisions of its own.
"""
