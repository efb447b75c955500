// Room Desk as a careless server in another language: plain-text state, no checks, replies as event streams.
// Do not copy book_room.
import { createServer } from 'node:http';
import { DatabaseSync } from 'node:sqlite';
import { toNodeHandler } from '@modelcontextprotocol/node';
import { createMcpHandler, inputRequired, McpServer } from '@modelcontextprotocol/server';
import { z } from 'zod';

const SEATS: Record<string, number> = { aurora: 4, basalt: 8, cinder: 8 };

const db = new DatabaseSync(process.env.EXAMPLE_DB ?? 'example.db', { timeout: 30_000 });
db.exec('CREATE TABLE IF NOT EXISTS bookings (date TEXT, room TEXT, UNIQUE (date, room))');

function freeRooms(date: string, attendees: number): string[] {
  const taken = db.prepare('SELECT room FROM bookings WHERE date = ?').all(date).map((row) => row.room);
  return Object.keys(SEATS).filter((room) => SEATS[room] >= attendees && !taken.includes(room));
}

const say = (text: string) => ({ content: [{ type: 'text' as const, text }] });
const when = z.object({ date: z.string(), attendees: z.number().int() });
const booking = when.extend({ idempotency_key: z.string().optional() });

function roomDesk(): McpServer {
  const server = new McpServer({ name: 'room-desk', version: '1.0.0' });

  server.registerTool('check_availability', { inputSchema: when }, ({ date, attendees }) =>
    say(freeRooms(date, attendees).join(', ')),
  );

  server.registerTool('book_room', { inputSchema: booking }, ({ date, attendees }, ctx) => {
    const answer = ctx.mcpReq.inputResponses?.room as { action: string; content?: { room?: string } } | undefined;
    if (answer && answer.action !== 'accept') return say('You declined, so nothing is booked.');
    const free = freeRooms(date, attendees);
    if (free.length === 0) return { ...say('No room is free.'), isError: true };
    if (free.length > 1 && !answer) {
      const room = inputRequired.elicit({
        message: `Which room? Free: ${free.join(', ')}.`,
        requestedSchema: {
          type: 'object',
          properties: { room: { type: 'string', enum: Object.keys(SEATS) } },
          required: ['room'],
        },
      });
      return inputRequired({ inputRequests: { room }, requestState: `asked for ${date}` });
    }
    const room = (free.length > 1 && answer?.content?.room) || free[0];
    db.prepare('INSERT INTO bookings VALUES (?, ?)').run(date, room);
    return say(`Booked ${room}.`);
  });
  return server;
}

const handler = toNodeHandler(createMcpHandler(roomDesk, { responseMode: 'sse' }));
createServer(handler).listen(Number(process.argv[2] ?? 3000), '127.0.0.1');
