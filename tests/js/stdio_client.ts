// The twin of tests/servers/stdio_client.py.
import { Client } from '@modelcontextprotocol/client';
import { StdioClientTransport } from '@modelcontextprotocol/client/stdio';

const [text, command, ...args] = process.argv.slice(2);
const { calls, answers } = JSON.parse(text);
const asked: string[] = [];
const reasons: string[] = [];

const client = new Client(
  { name: 'test', version: '1.0.0' },
  { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: 'auto' } },
);
client.setRequestHandler('elicitation/create', async ({ params }) => {
  asked.push(params.message);
  return { action: 'accept', content: { confirm: answers.shift() } };
});
await client.connect(new StdioClientTransport({ command, args }));
await client.listTools();
for (const [name, input] of calls) {
  const result: any = await client.callTool({ name, arguments: input });
  reasons.push(result._meta?.['mrtr-state/reason'] ?? (result.isError ? 'error' : 'ok'));
}
console.log(JSON.stringify({ version: client.getNegotiatedProtocolVersion(), asked, reasons }));
await client.close();
