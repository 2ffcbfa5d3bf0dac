"""The stores, which keep state across a restart."""
