name: Ship

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency: ship-${{ github.ref }}

env:
  BACKSTAY_URL: ${{ vars.BACKSTAY_URL }}
  MODEL_URL: ${{ vars.MODEL_URL }}

jobs:
  check:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install vendor/backstay-*.whl pytest --editable .
      - name: Gather the evidence, and promote nothing
        run: backstay ship --dry-run --markdown "$RUNNER_TEMP/checklist.md" -- pytest evals/
        env:
          BACKSTAY_TOKEN: ${{ secrets.BACKSTAY_CI_TOKEN }}
          MODEL_API_KEY: ${{ secrets.MODEL_API_KEY }}
      - if: ${{ !cancelled() }}
        run: cat "$RUNNER_TEMP/checklist.md" >> "$GITHUB_STEP_SUMMARY"

  ship:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    # Keep the operator's token in this environment, where a pull request can't read it.
    environment: production
    env:
      IMAGE: ${{ vars.IMAGE }}:${{ github.sha }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install vendor/backstay-*.whl pytest --editable .
      - name: Build and push the image
        run: |
          echo "$PASSWORD" | docker login "${IMAGE%%/*}" --username "$USERNAME" --password-stdin
          docker build --tag "$IMAGE" .
          docker push "$IMAGE"
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
      - name: Promote
        run: backstay ship --label "image=$IMAGE" -- pytest evals/
        env:
          BACKSTAY_TOKEN: ${{ secrets.BACKSTAY_OPERATOR_TOKEN }}
          MODEL_API_KEY: ${{ secrets.MODEL_API_KEY }}
