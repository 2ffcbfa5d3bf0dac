"""The API's messages and its client. Imports nothing else of Spillway."""
