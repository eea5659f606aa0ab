"""What one release may do that another could not."""

from collections.abc import Iterator

from backstay.core.release import Spec, Tool


def widenings(before: Spec, after: Spec) -> list[str]:
    found = []
    for name, tool in after.tools.items():
        if name not in before.tools:
            found.append(f"a new {tool.effect} tool, {name}")
        found += (f"{name} {change}" for change in _of_tool(before.tools.get(name), tool))
        if name in before.tools and tool.timeout and after.timeout_of(name) > before.timeout_of(name):
            found.append(f"{name} may take {tool.timeout:g} s, up from {before.timeout_of(name):g} s")
    for limit in ("timeout", "retries", "queue"):
        old, new = getattr(before.limits, limit), getattr(after.limits, limit)
        if new > old:
            found.append(f"limits.{limit} rises from {old:g} to {new:g}")
    if before.environment.network not in (None, after.environment.network) and after.environment.network != "none":
        found.append(f"the network goes from {before.environment.network} to {after.environment.network or 'unstated'}")
    return found


def _of_tool(before: Tool | None, after: Tool) -> Iterator[str]:
    old = before or Tool(after.schema)
    yield from (f"reaches {host}" for host in after.destinations if host not in old.destinations)
    for credential, scopes in after.credentials.items():
        if credential not in old.credentials:
            yield f"uses {credential}" + (f" ({', '.join(scopes)})" if scopes else "")
        else:
            yield from (
                f"uses {credential} with {scope}" for scope in scopes if scope not in old.credentials[credential]
            )
    if before is None:
        return
    if before.effect != after.effect:
        yield "becomes a write" if after.effect == "write" else "becomes a read, which no halt stops"
    if before.approval and not after.approval:
        yield "no longer needs approval"
    if after.idempotent and not before.idempotent:
        yield "may now be resent"
    if before.key and not after.key:
        yield "loses its business key"
    if before.compensate and not after.compensate:
        yield "becomes irreversible"
