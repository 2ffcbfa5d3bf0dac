"""`spillway bench coverage`: how much of each transfer tool's data avoids the firewall."""
