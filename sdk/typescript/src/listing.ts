// Calls about many runs at once.

import type { Abortable } from "./abort.js";
import type { Connection } from "./connection.js";
import { Invalid, NotFound } from "./errors.js";
import { Change_Action as Action, Ax, type Resource } from "./gen/ax/v1/ax_pb.js";
import { Status } from "./results.js";
import type { Run } from "./run.js";

export interface ListOptions extends Abortable {
  /** A label selector, as in `ax get -l`. */
  selector?: string;
}

/** @internal */
export async function listAll(
  connection: Connection,
  kind: string,
  { selector, signal }: ListOptions,
): Promise<Resource[]> {
  const request = { atespace: connection.server.atespace, kind, selector, pageSize: 1000, pageToken: "" };
  const found: Resource[] = [];
  do {
    const page = await connection.call(Ax.method.list, request, signal);
    found.push(...page.items);
    request.pageToken = page.nextPageToken;
  } while (request.pageToken);
  return found;
}

/** @internal */
export async function* asCompleted<R extends Run>(
  connection: Connection,
  runs: Iterable<R>,
  { selector, signal }: ListOptions,
): AsyncGenerator<R> {
  const all = [...runs];
  const [kind, other] = new Set(all.map((run) => run.ref.kind));
  if (other) throw new Invalid("asCompleted takes runs of one kind");
  if (!kind) return;
  const waiting = new Map(all.map((run) => [run.name, run]));
  const request = { atespace: connection.server.atespace, kind, selector };
  let unseen = new Set(waiting.keys());
  for await (const change of connection.stream(Ax.method.watch, () => request, signal)) {
    if (!change) {
      unseen = new Set(waiting.keys());
    } else if (change.action === Action.SYNCED) {
      const [missing] = unseen;
      if (missing) throw new NotFound(`${kind}/${missing} does not exist, or does not match the selector`);
    } else {
      const status = new Status(change.resource);
      const run = waiting.get(status.name);
      unseen.delete(status.name);
      if (run && change.action === Action.DELETED) throw new NotFound(`${run} was deleted`);
      if (run && status.settled) {
        waiting.delete(status.name);
        yield run;
      }
    }
    if (!waiting.size) return;
  }
}
