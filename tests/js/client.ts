// The official client. Arguments: the mode, the tool, its arguments and the answers as JSON, then the workers' URLs,
// which take the tool's legs in turn. Prints what happened as JSON.
import { Client, StreamableHTTPClientTransport } from '@modelcontextprotocol/client';

const [mode, name, args, answers, ...urls] = process.argv.slice(2);
const contents = JSON.parse(answers);
const report = { asked: [] as string[], legs: [] as number[], progress: 0 };

const client = new Client(
  { name: 'test', version: '1.0.0' },
  { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: mode as 'auto' | 'legacy' } },
);
client.setRequestHandler('elicitation/create', async ({ params }) => {
  report.asked.push(params.message);
  return { action: 'accept', content: contents.shift() };
});

const inTurn = (url: string | URL, init?: RequestInit) => {
  if (!String(init?.body).includes('"tools/call"')) return fetch(url, init);
  report.legs.push(report.legs.length % urls.length);
  return fetch(urls[report.legs.at(-1)!], init);
};
const requestInit = { headers: { authorization: 'Bearer alice', 'x-user': 'alice' } };
await client.connect(new StreamableHTTPClientTransport(new URL(urls[0]), { fetch: inTurn, requestInit }));
const onprogress = ({ message }: { message?: string }) => message ?? report.progress++;
const result = await client.callTool({ name, arguments: JSON.parse(args) }, { onprogress });
console.log(JSON.stringify({ ...report, result, version: client.getNegotiatedProtocolVersion() }));
await client.close();
