"""The operations over HTTP, behind tokens: a boundary that an agent can't cross."""
