FROM python:3.12-slim AS build
WORKDIR /build
COPY pyproject.toml .
COPY src src
RUN pip wheel --no-deps --wheel-dir dist .

FROM python:3.12-slim
COPY vendor/backstay-*.whl /wheels/
COPY --from=build /build/dist/ /wheels/
RUN pip install --no-cache-dir "$(echo /wheels/backstay-*.whl)[postgres,server]" /wheels/shop-*.whl \
    && useradd --uid 10001 shop
USER shop
WORKDIR /srv
ENV BACKSTAY_AGENT=shop
EXPOSE 8000

# `exec` runs the active release's code, so a promotion or a rollback needs no deploy.
# To serve the wheel itself, run `uvicorn shop.app:app --host 0.0.0.0` instead.
CMD ["backstay", "exec", "--listen", "0.0.0.0:8000", "--", "uvicorn", "shop.app:app"]
