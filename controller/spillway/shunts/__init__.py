"""The shunts and the holds: who may ask for what, and how each shunt begins and ends."""
