"""What the agent can do."""

import os

import httpx


def refund(order: str, cents: int) -> dict:
    """Refund an order."""
    response = httpx.post(f"{os.environ['PAYMENTS_URL']}/refunds", json={"order": order, "cents": cents})
    return response.raise_for_status().json()
