"""What outlasts the process: the SQLite store, its history and the audit trail."""
