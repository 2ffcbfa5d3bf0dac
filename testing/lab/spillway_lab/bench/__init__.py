"""`spillway bench`."""
