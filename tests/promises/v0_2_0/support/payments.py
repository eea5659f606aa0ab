from backstay.integrations import http

api = http.Client(base_url="https://pay.example.com")


def refund(order: str, cents: int) -> dict:
    """Refund part of an order."""
    return api.post("/refunds", json={"order": order, "cents": cents}).json()
