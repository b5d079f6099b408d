// Servers on loopback that tests put beside ax: a scripted model, and a relay that breaks connections.

import { once } from "node:events";
import { createServer as createHttpServer } from "node:http";
import { connect, createServer } from "node:net";
import { json } from "node:stream/consumers";
import { ax } from "./rig.js";

/** Starts a model in OpenAI's dialect. `script` takes a request's messages, and returns a text or `{ command }`. */
export async function scriptedModel(after, script) {
  let calls = 0;
  const server = createHttpServer(async (request, response) => {
    const answer = script((await json(request)).messages);
    const call = { index: 0, id: `call-${++calls}`, type: "function" };
    const tool = { ...call, function: { name: "bash", arguments: JSON.stringify(answer) } };
    const choice = answer.command
      ? { index: 0, delta: { role: "assistant", tool_calls: [tool] }, finish_reason: "tool_calls" }
      : { index: 0, delta: { role: "assistant", content: answer }, finish_reason: "stop" };
    const body = JSON.stringify({ choices: [choice], usage: { prompt_tokens: 100, completion_tokens: 10 } });
    response.writeHead(200, { "content-type": "text/event-stream" }).end(`data: ${body}\n\ndata: [DONE]\n\n`);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  after(() => server.close().closeAllConnections());
  process.env.OPENAI_BASE_URL = `http://127.0.0.1:${server.address().port}/v1`;
  process.env.OPENAI_API_KEY = "scripted";
}

/** Starts a relay to the local server. It breaks the connection in place of passing on bytes that `cutAt` accepts. */
export async function relay(after) {
  const path = JSON.parse(await ax("daemon", "start", "-o", "json")).socket;
  const state = { cutAt: undefined, cuts: 0, onRequest: undefined };
  const server = createServer((client) => {
    const upstream = connect(path);
    for (const end of [client, upstream]) {
      end.on("error", () => {}).on("close", () => [client.destroy(), upstream.destroy()]);
    }
    client.on("data", (data) => state.onRequest?.(data)).pipe(upstream);
    upstream.on("data", (data) => {
      if (!state.cutAt?.(data)) return client.write(data);
      state.cutAt = undefined;
      state.cuts++;
      client.destroy();
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  after(() => server.close());
  return Object.assign(state, { address: `127.0.0.1:${server.address().port}` });
}

/** Whether some bytes, which start with an HTTP/2 frame, have a frame of data. */
export function hasData(bytes) {
  for (let at = 0; at + 9 <= bytes.length; at += 9 + bytes.readUIntBE(at, 3)) if (bytes[at + 3] === 0) return true;
  return false;
}
