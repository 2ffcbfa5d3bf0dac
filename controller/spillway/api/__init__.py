"""The API's messages and its client. The bridge and the agents import only this and `util`."""
