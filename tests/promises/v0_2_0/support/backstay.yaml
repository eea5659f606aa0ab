agent: support
model: {id: anthropic/claude-sonnet-4-5-20250929}
tools:
  refund:
    python: payments:refund
    destinations: [pay.example.com]
    idempotent: true      # the provider applies each idempotency key once,
    key_lifetime: 86400   # and remembers it for a day
