"""The controller's side of the API."""
