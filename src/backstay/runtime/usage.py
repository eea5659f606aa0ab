"""Prices a model's tokens, from the table that genai-prices ships. It makes no request."""

from backstay.core.health import Usage
from backstay.core.models import parse_id


def priced(model_id: str | None, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> Usage:
    """Returns the usage of one model call, with its cost if the model's price is known."""
    usage = Usage(input_tokens, output_tokens)
    if not model_id:
        return usage
    import genai_prices  # It is slow to import, and most commands don't need it.

    model = parse_id(model_id)
    cached = min(Usage(cached_tokens).input_tokens, input_tokens)
    tokens = genai_prices.Usage(input_tokens=input_tokens, output_tokens=output_tokens, cache_read_tokens=cached)
    try:
        provider = "aws" if model.provider == "bedrock" else model.provider
        price = genai_prices.calc_price(tokens, model.name, provider_id=provider)
    except (LookupError, ValueError):
        return usage
    return Usage(input_tokens, output_tokens, float(price.total_price))
