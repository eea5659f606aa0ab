env: {PAYMENTS_URL: "https://payments.internal"}
probes:
  refund:
    tool: refund
    args: {order: A1, cents: 500}
    expect:
      calls:
        - {tool: refund, args: {order: A1, cents: 500}, effect: write, decision: allowed}
      requests:
        - {request: POST payments.internal/refunds, body: {order: A1, cents: 500}}
