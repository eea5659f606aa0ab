// Puts each of OpenClaw's tool calls through Backstay's fence. With no answer, the call is blocked.
import { randomUUID } from "node:crypto";
import { connect } from "node:net";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

const { BACKSTAY_URL, BACKSTAY_AGENT, BACKSTAY_TOKEN, BACKSTAY_SUPERVISOR, BACKSTAY_EVAL_STORE } = process.env;
// OpenClaw may register a plugin more than once, and each copy must find the calls that another began.
const open = (globalThis[Symbol.for("backstay.calls")] ??= new Map());
const reporting = (globalThis[Symbol.for("backstay.reports")] ??= new Set());

async function ask(operation, request) {
  // Backstay keeps declared credentials out of its ledger, so it is told which variables the request shows.
  const text = JSON.stringify(request);
  const shows = (value) => [JSON.stringify(value).slice(1, -1), encodeURIComponent(value)].some((s) => text.includes(s));
  const variables = Object.fromEntries(Object.entries(process.env).filter(([, value]) => shows(value.trim())));
  const body = JSON.stringify({ ...request, variables });
  const signal = AbortSignal.timeout(12_000);
  let answer;
  if (BACKSTAY_SUPERVISOR) {
    answer = await json(connect({ path: BACKSTAY_SUPERVISOR, signal }).end(`${operation} ${body}\n`));
  } else {
    const url = new URL(`${BACKSTAY_URL?.replace(/\/$/, "")}/v1/agents/${BACKSTAY_AGENT}/${operation}`);
    if (url.protocol !== "https:" && !["127.0.0.1", "localhost", "[::1]"].includes(url.hostname)) {
      throw new Error("BACKSTAY_URL must start with https://, unless the server is on this machine");
    }
    const headers = { authorization: `Bearer ${BACKSTAY_TOKEN}`, "content-type": "application/json" };
    answer = await (await fetch(url, { method: "POST", headers, body, signal, redirect: "error" })).json();
  }
  if (answer?.error) throw new Error(answer.message);
  return answer;
}

export default {
  id: "backstay",
  name: "Backstay",
  register(api) {
    async function end(request) {
      for (let pause = 500; pause < 60_000; pause *= 2) {
        try {
          return await ask("end_call", request);
        } catch (error) {
          api.logger.warn(`Backstay didn't record how call ${request.call} ended: ${error.message}`);
          await sleep(pause, null, { ref: false });
        }
      }
    }

    async function before(event, context) {
      const call = randomUUID();
      // A call made with no agent turn has no conversation, so it is a run by itself.
      const run = event.runId ? (context.sessionId ?? context.sessionKey ?? event.runId) : `invoke:${call}`;
      try {
        // OpenClaw doesn't wait for `after`, and a repeat that overtook its report would look like a simultaneous call.
        const earlier = [...reporting].filter((report) => report.run === event.runId).map((report) => report.done);
        if (earlier.length) await Promise.race([Promise.all(earlier), sleep(2000, null, { ref: false })]);
        const askedAt = performance.now();
        const begun = await ask("begin_call", { call, run, tool: event.toolName, args: event.params ?? {} });
        if (begun.send !== true) return { block: true, blockReason: `Backstay: ${begun.message}` };
        // After a pause, the call may have been found absent and made by another.
        if (performance.now() - askedAt > 1000 * begun.send_within) throw new Error("its clearance came too late");
        if (begun.is_write && BACKSTAY_EVAL_STORE) throw new Error("an eval sends no write");
        if (event.runId) open.set(`${event.runId} ${event.toolCallId}`, { call, intent_id: begun.intent_id });
        if (begun.args) return { params: begun.args };
      } catch (error) {
        void end({ call, outcome: "NOT_SENT", reason: error.message });
        return { block: true, blockReason: `Backstay: BLOCKED: not sent: ${error.message}` };
      }
    }

    async function after(event) {
      const key = `${event.runId} ${event.toolCallId}`;
      const begun = open.get(key);
      if (!open.delete(key)) return;
      // A command that ran to its end has a known result, whatever its exit status.
      const ran = event.result?.details?.status === "completed";
      const ending = event.error && !ran ? { outcome: "ERROR", reason: event.error } : { outcome: "SUCCEEDED" };
      const report = { run: event.runId, done: end({ ...begun, ...ending, receipt: event.result ?? null }) };
      reporting.add(report);
      await report.done;
      reporting.delete(report);
    }

    // Last, so that a call which another plugin blocks is never recorded as sent.
    api.on("before_tool_call", before, { priority: -1_000_000 });
    api.on("after_tool_call", after);
  },
};
