"""A run as users hold it. Each method of the session is offered both blocking and async."""

from typing import Any, NoReturn, Self

from backstay.core.calls import Effect, Outcome, OutcomeError, Result
from backstay.core.errors import InvalidInput, Refused, StoreUnavailable
from backstay.core.health import Usage
from backstay.core.models import parse_id
from backstay.core.release import Release
from backstay.core.runs import Again, TurnMessage
from backstay.engine.operations import run_blocking
from backstay.engine.runs import CarriedCall
from backstay.runtime.invoking import ASYNC, BLOCKING, Invoker
from backstay.runtime.scope import enter_scope
from backstay.runtime.session import PlannedCall, RunSession
from backstay.runtime.worker import Worker


class Intent:
    """A call that is recorded, and sent only when it is dispatched."""

    def __init__(self, plan: PlannedCall) -> None:
        self._plan = plan
        self.id = plan.latest.intent_id
        self.tool = plan.call.tool
        self.release = (plan.call.planned or plan.call).release

    @property
    def outcome(self) -> Outcome:
        """Its outcome as of its planning, or of its last dispatch."""
        return self._plan.latest.outcome

    @property
    def reason(self) -> str | None:
        """Why it has not succeeded, if it was refused or it failed."""
        return self._plan.latest.reason

    def dispatch(self) -> Result:
        """Sends it if the fence still allows. It never raises for an outcome, and never repeats a success."""
        return run_blocking(self._plan.dispatch(BLOCKING))

    async def adispatch(self) -> Result:
        """`dispatch`, for an event loop."""
        return await self._plan.dispatch(ASYNC)


class Run:
    """One unit of work. Use it in `with` or `async with`."""

    def __init__(
        self, worker: Worker, run_id: str, tenant: str | None, again: Again | None, message: TurnMessage | None = None
    ) -> None:
        self.id = run_id
        self._entry = (worker, run_id, tenant, again, message)
        self._is_nested = False
        self._session: RunSession | None = None

    @property
    def _held(self) -> RunSession:
        if self._session is None:
            raise InvalidInput("the run has not been entered", hint="Use `with agent.run(...) as run:`.")
        return self._session

    @property
    def release(self) -> Release:
        """The release that the run is under, with its prompts, its model and its tools."""
        return self._held.release

    @property
    def tenant(self) -> str | None:
        """Whom the run is for, if anyone."""
        return self._held.tenant

    @property
    def payload(self) -> Any:
        """What `agent.submit` queued, or None."""
        return self._held.payload

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"run {self.id} can't be pickled; give the other process a run id of its own to enter")

    def __enter__(self) -> Self:
        return run_blocking(self._enter(BLOCKING))

    async def __aenter__(self) -> Self:
        return await self._enter(ASYNC)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run_blocking(self._leave(BLOCKING, error))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._leave(ASYNC, error)

    async def _enter(self, io: Invoker) -> Self:
        """Enters the run. A tool that enters the run which called it shares its caller's session."""
        worker, run_id, tenant, *_ = self._entry
        caller = RunSession.of_calling_tool(worker, tenant)
        self._is_nested = caller is not None and caller.run_id == run_id
        if caller and self._is_nested:
            self._session = caller
        else:
            self._hold(await RunSession.enter(io, *self._entry))
        return self

    def _hold(self, session: RunSession) -> None:
        self._session = session
        self._leave_scope = enter_scope(lambda: session)

    async def _leave(self, io: Invoker, error: BaseException | None) -> None:
        if not self._is_nested:
            self._leave_scope()
            await self._held.leave(io, raised=error is not None, failed=counts_as_failure(error))

    def call(
        self, tool: str, args: dict[str, Any] | None = None, *, step: str | None = None, context: Any = None
    ) -> Any:
        """Sends the call through the fence and returns what the tool returned, or else raises `OutcomeError`.

        `context` is what a framework would inject into the tool, and what `{context.FIELD}` in its key reads.
        """
        return _receipt(run_blocking(self._held.send(BLOCKING, tool, args, step, context=context)))

    async def acall(
        self, tool: str, args: dict[str, Any] | None = None, *, step: str | None = None, context: Any = None
    ) -> Any:
        """`call`, for an event loop."""
        return _receipt(await self._held.send(ASYNC, tool, args, step, context=context))

    def plan(
        self, tool: str, args: dict[str, Any] | None = None, *, step: str | None = None, context: Any = None
    ) -> Intent:
        """Records the call without sending it."""
        return Intent(run_blocking(self._held.plan(BLOCKING, tool, args, step, context)))

    async def aplan(
        self, tool: str, args: dict[str, Any] | None = None, *, step: str | None = None, context: Any = None
    ) -> Intent:
        """`plan`, for an event loop."""
        return Intent(await self._held.plan(ASYNC, tool, args, step, context))

    def intent(self, intent_id: str) -> Intent:
        """Returns an intent of this run, even one that was planned before this `with` block."""
        return Intent(run_blocking(self._held.recorded_plan(BLOCKING, intent_id)))

    async def aintent(self, intent_id: str) -> Intent:
        """`intent`, for an event loop."""
        return Intent(await self._held.recorded_plan(ASYNC, intent_id))

    def carried(self) -> list[CarriedCall]:
        """Returns the stale plans whose arguments a bridge has converted. None is sent until you call it."""
        return run_blocking(self._held.carried(BLOCKING))

    async def acarried(self) -> list[CarriedCall]:
        """`carried`, for an event loop."""
        return await self._held.carried(ASYNC)

    def save(self, state: Any) -> None:
        """Saves JSON state, stamped with the release and its state version."""
        run_blocking(self._held.save(BLOCKING, state))

    async def asave(self, state: Any) -> None:
        """`save`, for an event loop."""
        await self._held.save(ASYNC, state)

    def load(self, *, resume: bool = False) -> Any:
        """Returns the saved state, or None. With `resume`, the calls made before that save count as seen."""
        return run_blocking(self._held.load(BLOCKING, resume))

    async def aload(self, *, resume: bool = False) -> Any:
        """`load`, for an event loop."""
        return await self._held.load(ASYNC, resume)

    def acknowledge(self, *intent_ids: str) -> list[Effect]:
        """Counts these successes, or all, as seen, and returns them. An equal call is then a repeat, and is sent."""
        run_blocking(self._held.reach_store(BLOCKING))
        return run_blocking(self._held.acknowledge(BLOCKING, set(intent_ids) or None))

    async def aacknowledge(self, *intent_ids: str) -> list[Effect]:
        """`acknowledge`, for an event loop."""
        await self._held.reach_store(ASYNC)
        return await self._held.acknowledge(ASYNC, set(intent_ids) or None)

    def report_model(self, answered: str, name: str | None = None) -> None:
        """Blocks this run's writes unless the model that answered is one of the release's, or the one named."""
        run_blocking(self._held.report_model(BLOCKING, answered, name))

    async def areport_model(self, answered: str, name: str | None = None) -> None:
        """`report_model`, for an event loop."""
        await self._held.report_model(ASYNC, answered, name)

    def report_usage(
        self,
        input_tokens: int,
        output_tokens: int,
        *,
        cached_tokens: int = 0,
        model: str | None = None,
        cost: float | None = None,
    ) -> None:
        """Adds one model call to the release's health. It waits for nothing, so async code calls it too.

        `cached_tokens` is the part of the input that was read from a cache. Without a `cost` in US dollars, the call is
        priced as one of `model`, or of the release's model.
        """
        if cost is None:
            usage = priced(model or self.release.model.id, input_tokens, output_tokens, cached_tokens)
        else:
            usage = Usage(input_tokens, output_tokens, cost)
        self._held.add_usage(usage)

    def score(self, score: float) -> None:
        """Records how well the run went, from 0 to 1."""
        run_blocking(self._held.score(BLOCKING, score))

    async def ascore(self, score: float) -> None:
        """`score`, for an event loop."""
        await self._held.score(ASYNC, score)


def _receipt(result: Result) -> Any:
    if result.outcome != Outcome.SUCCEEDED and not result.returned:
        raise OutcomeError(result)
    return result.receipt


def counts_as_failure(error: BaseException | None) -> bool:
    """Says whether a block that ended so counts against its release in a canary."""
    if isinstance(error, OutcomeError):
        return error.result.outcome not in (Outcome.STALE, Outcome.AWAITING_APPROVAL)
    return isinstance(error, Exception) and not isinstance(error, Refused | StoreUnavailable)


def priced(model_id: str | None, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> Usage:
    """Returns the usage of one model call, with its cost if the table that genai-prices ships has the model."""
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
