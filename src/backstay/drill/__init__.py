"""The fault drill. It causes a fault at each of eight boundaries, with real processes and scratch stores."""
