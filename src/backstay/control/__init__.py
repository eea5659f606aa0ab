"""What an operator does: the operations and procedures behind the commands, the console and the API."""
