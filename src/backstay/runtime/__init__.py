"""What an agent holds: a connection, a worker lease and its runs."""
