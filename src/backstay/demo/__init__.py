"""`backstay demo`: a bad release of a real agent, and the way back from it."""
