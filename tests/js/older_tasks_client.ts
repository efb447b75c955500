// Calls a tool as a task of 2025-11-25, once for each answer to the gate, and prints how each call ended.
import { Client } from '@modelcontextprotocol/sdk/client/index.js';
import { StdioClientTransport } from '@modelcontextprotocol/sdk/client/stdio.js';
import { ElicitRequestSchema } from '@modelcontextprotocol/sdk/types.js';

const [text, command, ...args] = process.argv.slice(2);
const { calls, answers } = JSON.parse(text);
const endings: unknown[] = [];

const client = new Client({ name: 'test', version: '1.0.0' }, { capabilities: { elicitation: { form: {} } } });
client.setRequestHandler(ElicitRequestSchema, async () => ({ action: 'accept', content: { confirm: answers.shift() } }));
await client.connect(new StdioClientTransport({ command, args }));
for (const [name, input] of calls) {
  const stream = client.experimental.tasks.callToolStream({ name, arguments: input }, undefined, { task: {} });
  const first: any = (await stream.next()).value;
  endings.push(first.error ? [first.error.code, first.error.data?.reason] : first.type);
}
console.log(JSON.stringify(endings));
await client.close();
