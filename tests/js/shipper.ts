// The twin of tests/servers/shipper.py, with the tools of the conformance suite's task scenarios beside its own.
// With a port it serves HTTP, and without one stdio.
import { randomBytes } from 'node:crypto';
import { appendFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { setTimeout } from 'node:timers/promises';
import { toNodeHandler } from '@modelcontextprotocol/node';
import { createMcpHandler, inputRequired, McpServer } from '@modelcontextprotocol/server';
import { declaresTasksExtension, InMemoryTaskStore, TasksExtension } from '@modelcontextprotocol/server/ext/tasks';
import { serveStdio } from '@modelcontextprotocol/server/stdio';
import { z } from 'zod';

const store = new InMemoryTaskStore();
const say = (text: string, isError = false) => ({ content: [{ type: 'text' as const, text }], isError });
const form = (message: string, properties: any, required: string[] = []): any =>
  inputRequired.elicit({ message, requestedSchema: { type: 'object', properties, required } });

function shipper(): McpServer {
  const tasks = new TasksExtension(store, { defaultPollIntervalMs: 20 });
  const server = new McpServer({ name: 'teller', version: '1.0.0' }, { extensions: [tasks] });
  const start = async (ctx: any, work: (task: any) => Promise<any>, ttlMs?: number): Promise<any> => {
    const handle = await tasks.create(ctx, { ttlMs });
    const task = store.handle(handle.taskId);
    work(task).then(task.complete, (error) => task.fail({ code: -32603, message: String(error) }));
    return handle;
  };
  const tool = (name: string, run: (args: any, ctx: any) => any) =>
    server.registerTool(name, { inputSchema: z.looseObject({}) }, run);

  tool('ship', ({ tag, ask = true, seconds = 0, ttlMs }, ctx) => {
    const work = async (task: any) => {
      const question = form('How many?', { count: { type: 'integer', maximum: 8 } }, ['count']);
      const count = ask ? (await task.requireInput({ count: question })).count.content.count : 0;
      appendFileSync(process.env.TELLER_EFFECTS!, `${tag} ${count}\n`);
      await setTimeout(seconds * 1000);
      return say(`shipped ${count}, receipt ${randomBytes(4).toString('hex')}`);
    };
    return start(ctx, work, ttlMs);
  });

  const named = { name: { type: 'string' }, confirm: { type: 'boolean' } };
  tool('greet', ({ name }) => say(`Hello, ${name}!`));
  tool('slow_compute', ({ seconds = 0 }, ctx) => {
    const work = (task?: any) => setTimeout(seconds * 1000, say('Computed.'), { signal: task?.signal });
    return declaresTasksExtension(ctx) ? start(ctx, work) : work();
  });
  tool('failing_job', (_, ctx) => start(ctx, () => setTimeout(1000, say('It failed.', true))));
  tool('protocol_error_job', (_, ctx) => start(ctx, () => Promise.reject('It broke.')));
  const asking = (requests: any) => (task: any) => task.requireInput(requests).then(() => say('Done.'));
  tool('confirm_delete', (_, ctx) => start(ctx, asking({ sure: form('Delete?', named) })));
  tool('multi_input', (_, ctx) => start(ctx, asking({ one: form('Name?', named), two: form('Sure?', named) })));
  tool('test_tool_with_task', (_, ctx) => {
    const answer = ctx.mcpReq.inputResponses?.user_name;
    if (!answer) return inputRequired({ inputRequests: { user_name: form('Name?', named) } });
    return start(ctx, async () => say(`Hello, ${answer.content.name}!`));
  });
  return server;
}

if (process.argv[2]) createServer(toNodeHandler(createMcpHandler(shipper))).listen(Number(process.argv[2]), '127.0.0.1');
else serveStdio(shipper);
