"""The HTTP API and the console. Callers need a token, so an agent can do only what its role allows."""
