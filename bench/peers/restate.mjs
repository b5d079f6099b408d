// One handler, which journals as many steps of 1 KiB as it is asked for, and returns how many it ran.
import { randomBytes } from 'node:crypto';
import { createServer } from 'node:http2';
// biome-ignore lint/correctness/noUnresolvedImports: only bench/peers/install fetches this package.
import { createEndpointHandler, service } from '@restatedev/restate-sdk';

async function run(context, steps) {
  let ran = 0;
  for (let step = 0; step < steps; step++) {
    await context.run('step', () => {
      ran++;
      return randomBytes(512).toString('hex');
    });
  }
  return ran;
}

createServer(createEndpointHandler({ services: [service({ name: 'bench', handlers: { run } })] })).listen(9080, '127.0.0.1');
