"""One module for each part of the console. A view takes a `Visit` and runs on a worker thread."""
