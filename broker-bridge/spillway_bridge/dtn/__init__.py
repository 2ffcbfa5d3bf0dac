"""The reporter runs on a transfer node, and reports encrypted control channels to Zeek.

It reads them from the GridFTP server's log.
"""
