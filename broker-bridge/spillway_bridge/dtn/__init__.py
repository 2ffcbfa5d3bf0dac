"""The reporter runs on a transfer node, and reports encrypted transfers to Zeek.

It joins the GridFTP server's log to the files and sockets that the server's processes have open.
"""
