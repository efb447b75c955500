// The twin of tests/servers/teller.py: plain-text state, no checks, replies as event streams.
// With a port it serves HTTP, and without one stdio.
import { randomBytes, randomUUID } from 'node:crypto';
import { appendFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { setTimeout } from 'node:timers/promises';
import { NodeStreamableHTTPServerTransport, toNodeHandler } from '@modelcontextprotocol/node';
import { createMcpHandler, inputRequired, McpServer, ResourceTemplate } from '@modelcontextprotocol/server';
import { serveStdio } from '@modelcontextprotocol/server/stdio';
import { z } from 'zod';

const say = (text: string) => ({ content: [{ type: 'text' as const, text }] });
const receipt = () => randomBytes(4).toString('hex');

async function work({ tag, seconds = 0, ask = true, fail = false }: any, ctx: any, finish: (text: string) => any) {
  const answer = ctx.mcpReq.inputResponses?.count;
  if (ask && !answer) {
    const requestedSchema: any = { type: 'object', properties: { count: { type: 'integer' } }, required: ['count'] };
    const count = inputRequired.elicit({ message: 'How many?', requestedSchema });
    return inputRequired({ inputRequests: { count }, requestState: `plain ${tag}` });
  }
  if (answer && answer.action !== 'accept') return finish(`heard ${answer.action}`);
  appendFileSync(process.env.TELLER_EFFECTS!, `${tag} ${answer?.content.count ?? 0}\n`);
  const progressToken = ctx.mcpReq._meta?.progressToken;
  if (progressToken !== undefined) {
    await ctx.mcpReq.notify({ method: 'notifications/progress', params: { progressToken, progress: 1 } });
  }
  await setTimeout(seconds * 1000);
  if (fail) throw new Error('The till is stuck.');
  const answers = Object.entries<any>(ctx.mcpReq.inputResponses ?? {});
  const saw = answers.map(([key, each]) => `${key}(${Object.keys(each.content ?? {}).join(' ')})`).join(' ');
  return finish(`state ${ctx.mcpReq.requestState() ?? 'None'}, saw ${saw}, receipt ${receipt()}`);
}

function teller(): McpServer {
  const server = new McpServer({ name: 'teller', version: '1.0.0' });
  const tagged = z.object({ tag: z.string() });
  const options = { seconds: z.number(), ask: z.boolean(), fail: z.boolean(), count: z.number().int().max(8) };
  const inputSchema = tagged.extend(z.object(options).partial().shape);
  server.registerTool('act', { inputSchema }, (args, ctx) => work(args, ctx, say));
  server.registerTool('peek', { inputSchema: tagged, annotations: { readOnlyHint: true } }, () => say(receipt()));
  server.registerPrompt('brief', { argsSchema: tagged }, (args, ctx) =>
    work(args, ctx, (text) => ({ messages: [{ role: 'user', content: { type: 'text', text } }] })),
  );
  server.registerResource('note', new ResourceTemplate('note://{tag}', { list: undefined }), {}, (uri, args, ctx) =>
    work(args, ctx, (text) => ({ contents: [{ uri: uri.href, text }] })),
  );
  return server;
}

const modern = toNodeHandler(createMcpHandler(teller, { responseMode: 'sse' }));
const sessions = new Map<string, NodeStreamableHTTPServerTransport>();

const http = createServer(async (request, response) => {
  if (String(request.headers['mcp-protocol-version'] ?? '') >= '2026') return modern(request, response);
  let session = sessions.get(String(request.headers['mcp-session-id']));
  if (!session) {
    session = new NodeStreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      onsessioninitialized: (id) => void sessions.set(id, session!),
    });
    await teller().connect(session);
  }
  await session.handleRequest(request, response);
});

if (process.argv[2]) http.listen(Number(process.argv[2]), '127.0.0.1');
else serveStdio(teller);
