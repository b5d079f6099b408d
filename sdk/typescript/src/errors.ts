// What the SDK throws.

import { status } from "@grpc/grpc-js";

/** The base of the SDK's errors. */
export class AxError extends Error {
  override name = this.constructor.name;
}

/** The request is wrong, whatever the server's state. */
export class Invalid extends AxError {}
/** There is no such run, resource, agent, command or file. */
export class NotFound extends AxError {}
/** The name is taken. */
export class AlreadyExists extends AxError {}
/** The run's state does not allow this, as when it has ended. */
export class Conflict extends AxError {}
/** The caller may not do this. */
export class Denied extends AxError {}
/** The atespace's quota has no room for this. */
export class QuotaExceeded extends AxError {}
/** The server cannot be reached or started. */
export class Unavailable extends AxError {}
/** What `check()` throws for a Task, a turn or a command that did not succeed. */
export class RunFailed extends AxError {}

const BY_CODE: Partial<Record<status, typeof AxError>> = {
  [status.INVALID_ARGUMENT]: Invalid,
  [status.OUT_OF_RANGE]: Invalid,
  [status.NOT_FOUND]: NotFound,
  [status.ALREADY_EXISTS]: AlreadyExists,
  [status.FAILED_PRECONDITION]: Conflict,
  [status.ABORTED]: Conflict,
  [status.PERMISSION_DENIED]: Denied,
  [status.UNAUTHENTICATED]: Denied,
  [status.RESOURCE_EXHAUSTED]: QuotaExceeded,
  [status.UNAVAILABLE]: Unavailable,
};
/** How gRPC words a stream that broke without a status from the server. */
const CUT = /^(Call cancelled|Received RST_STREAM|Write error|Failed to start HTTP\/2 stream)/;

/** @internal */
export function translated(error: { code: status; details: string }): AxError {
  const kind = BY_CODE[error.code] ?? (CUT.test(error.details) ? Unavailable : AxError);
  return new kind(error.details || status[error.code]);
}
