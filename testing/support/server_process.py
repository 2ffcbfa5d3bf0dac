"""A real process that holds files and connections as a GridFTP server's session does."""

import socket
import subprocess
import sys

# It runs each line that comes over its control channel, which is its standard input.
_PROGRAM = """
import os, socket
control = socket.socket(fileno=0).makefile("rw")
for line in control:
    exec(line)
    print(file=control, flush=True)
"""


class ServerProcess:
    def __init__(self, address="127.0.0.1"):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self._listener.settimeout(20)
        self._ends = [socket.create_connection(self._listener.getsockname()[:2], 20)]
        with self._listener.accept()[0] as control:
            self._process = subprocess.Popen([sys.executable, "-Sc", _PROGRAM], stdin=control)
        self.pid = self._process.pid
        self.do("pass")

    def do(self, statement):
        self._ends[0].sendall(statement.encode() + b"\n")
        assert self._ends[0].recv(1) == b"\n"

    def open(self, path, mode="rb", name="file"):
        """Open a file, in place of the last one of this name."""
        self.do(f"{name} = open({str(path)!r}, {mode!r})")

    def connect(self, name="data"):
        """Open a connection, in place of the last one of this name. Return the process's port."""
        self.do(f"{name} = socket.create_connection({self._listener.getsockname()[:2]})")
        end, peer = self._listener.accept()
        self._ends.append(end)
        return peer[1]

    def stop(self):
        self._process.kill()
        self._process.wait()
        for each in (*self._ends, self._listener):
            each.close()
