"""The tests that every back end must pass. They use only its interfaces, and real packets."""
