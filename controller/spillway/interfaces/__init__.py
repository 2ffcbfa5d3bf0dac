"""What the services need of a back end and of a store."""
