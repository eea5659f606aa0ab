// Tasks on the official TypeScript SDK; the Python one has none.
// With no arguments it is a server, which keeps its effects in `applied`. With a command, it is that server's client:
// it makes a call for each line that it reads, and prints how the call ended.
const { appendFileSync } = require("node:fs");
const { createInterface } = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { z } = require("zod");
const sdk = (path) => require(`@modelcontextprotocol/sdk/${path}.js`);

async function serve() {
  const { InMemoryTaskStore } = sdk("experimental/tasks/stores/in-memory");
  const capabilities = { tasks: { cancel: {}, requests: { tools: { call: {} } } } };
  const options = { capabilities, taskStore: new InMemoryTaskStore() };
  const server = new (sdk("server/mcp").McpServer)({ name: "builds", version: "1" }, options);
  const tool = { description: "Start a build.", inputSchema: { target: z.string() } };
  server.experimental.tasks.registerToolTask("build", tool, {
    async createTask({ target }, { taskStore }) {
      appendFileSync("applied", `${target}\n`);
      const task = await taskStore.createTask({ pollInterval: 20 });
      (async () => {
        if (target === "endless") return;
        await sleep(30);
        const result = { content: [{ type: "text", text: `built ${target}` }], isError: target === "broken" };
        await taskStore.storeTaskResult(task.taskId, result.isError ? "failed" : "completed", result);
      })();
      return { task };
    },
    getTask: (_, { taskId, taskStore }) => taskStore.getTask(taskId),
    getTaskResult: (_, { taskId, taskStore }) => taskStore.getTaskResult(taskId),
  });
  await server.connect(new (sdk("server/stdio").StdioServerTransport)());
}

async function call(command, ...args) {
  const client = new (sdk("client/index").Client)({ name: "test", version: "1" });
  await client.connect(new (sdk("client/stdio").StdioClientTransport)({ command, args, env: process.env }));
  await client.listTools();
  const tasks = client.experimental.tasks;
  for await (const target of createInterface({ input: process.stdin })) {
    for await (const step of tasks.callToolStream({ name: "build", arguments: { target } })) {
      if (step.type === "taskCreated" && target === "endless" && step.task.status === "working") {
        await tasks.cancelTask(step.task.taskId);
      }
      if (step.type === "result") console.log(JSON.stringify(step.result.content.map((part) => part.text).join(" ")));
      if (step.type === "error") console.log(JSON.stringify(step.error.message));
    }
  }
  await client.close();
}

process.argv.length > 2 ? call(...process.argv.slice(2)) : serve();
