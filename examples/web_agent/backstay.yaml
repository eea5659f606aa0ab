agent: shop
entry: shop.app:app
model:
  id: openai/gpt-4.1-mini-2025-04-14
sampling: {temperature: 0}
prompts:
  system: system.md
tools:
  refund:
    python: shop.tools:refund
    key: "refund:{order}"
    destinations: [payments.internal]
    owner: payments
