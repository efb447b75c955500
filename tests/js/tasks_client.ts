// The twin of tests/servers/tasks_client.py. With a list of URLs, the workers take the requests in turn.
import { Client, StreamableHTTPClientTransport } from '@modelcontextprotocol/client';
import { TasksClientExtension } from '@modelcontextprotocol/client/ext/tasks';

const [list, name, args, text] = process.argv.slice(2);
const [urls, answers, asked, tasks] = [list.split(','), JSON.parse(text), [] as string[], new TasksClientExtension()];
const client = new Client(
  { name: 'test', version: '1.0.0' },
  { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: 'auto' }, extensions: [tasks] },
);
let sent = 0;
const inTurn = (_: string | URL, init?: RequestInit) => fetch(urls[sent++ % urls.length], init);
const requestInit = { headers: { 'x-user': 'alice' } };
await client.connect(new StreamableHTTPClientTransport(new URL(urls[0]), { fetch: inTurn, requestInit }));

const { task }: any = await tasks.callTool({ name, arguments: JSON.parse(args) });
const onUpdate = async ({ inputRequests = {} }: any) => {
  for (const [key, { params }] of Object.entries<any>(inputRequests)) {
    asked.push(params.message);
    await tasks.update(task.taskId, { [key]: { action: 'accept', content: { count: answers.shift() } } });
  }
};
const done: any = await tasks.waitFor(task.taskId, { onUpdate });
console.log(JSON.stringify({ asked, text: done.result.content[0].text }));
await client.close();
