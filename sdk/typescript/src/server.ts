// Which server a client talks to. The `ax` binary finds and starts the local one.

import { resolve } from "node:path";
import type { Abortable } from "./abort.js";
import { Access, type AccessOptions } from "./access.js";
import { Cli } from "./cli.js";
import { Invalid, Unavailable } from "./errors.js";

const KEYS = ["GOOGLE_API_KEY", "GEMINI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_API_KEY"];
const BASE_URLS = ["GOOGLE_GEMINI_BASE_URL", "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"];

export interface ClientOptions extends AccessOptions {
  /** `https://HOST[:PORT]`, `HOST:PORT`, `:PORT` or `unix:PATH`. The default is `AX_SERVER`, or else the local server. */
  server?: string;
  /** The local server's `ax.yaml`. */
  config?: string;
  /** The tenant. The default is `default`. */
  atespace?: string;
}

export class Server {
  /** It is undefined for the local server. */
  readonly address: string | undefined;
  readonly access: Access;
  readonly atespace: string;
  /** The variables that Models name in place of a Secret. */
  readonly lent = new Set<string>();
  readonly #config: string | undefined;
  /** The folder decides which ax.yaml is found, and so which server is the local one. */
  readonly #folder = process.cwd();

  constructor(options: ClientOptions) {
    const address = options.server || process.env.AX_SERVER;
    if (address && options.config) {
      throw new Invalid(`config is for the local server, but server or AX_SERVER names ${address}: drop one of them`);
    }
    this.address = address ? parsed(address) : undefined;
    this.access = new Access(this.address, options);
    this.atespace = options.atespace || "default";
    this.#config = options.config && resolve(options.config);
  }

  /** The model keys, which go to the user's own local server and to no other. */
  credentials(): { variables: Record<string, string>; configConfirmed: boolean } | undefined {
    if (this.address) return undefined;
    const variables: Record<string, string> = {};
    for (const name of [...KEYS, ...BASE_URLS, ...this.lent]) {
      const value = process.env[name];
      if (value) variables[name] = value;
    }
    return { variables, configConfirmed: Boolean(this.#config) };
  }

  /** Where to connect. The local server runs once this returns. */
  async target(): Promise<string> {
    if (this.address) return this.address;
    try {
      return `unix:${JSON.parse(await this.run(["daemon", "start", "-o", "json"])).socket}`;
    } catch (error) {
      throw new Unavailable((error as Error).message);
    }
  }

  /** Returns what a command of the CLI prints. */
  async run(args: string[], { input = "", signal }: Abortable & { input?: string } = {}): Promise<string> {
    signal?.throwIfAborted();
    using cli = await this.spawn(args);
    return await cli.output(input, signal);
  }

  /** Starts a command of the CLI that talks to this server. */
  async spawn(args: string[]): Promise<Cli> {
    const flags = Object.entries({ server: this.address, config: this.#config, atespace: this.atespace });
    const given = flags.filter(([, value]) => value).map(([flag, value]) => `--${flag}=${value}`);
    const env = { ...process.env, AX_SERVER: "", AX_CONTEXT: "local", ...(await this.access.variables()) };
    return new Cli([...given, ...args], this.#folder, env);
  }
}

function parsed(address: string): string {
  if (address.startsWith("unix:")) return `unix:${resolve(address.replace(/^unix:(\/\/)?/, ""))}`;
  const secure = /^https:\/\/([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d+))?\/?$/.exec(address);
  if (secure) return `https://${secure[1]}:${secure[2] ?? 443}`;
  const plain = /^(?:http:\/\/)?([\w.-]*|\[[\da-fA-F:.]+\]):(\d+)\/?$/.exec(address);
  if (plain) return `${plain[1] || "127.0.0.1"}:${plain[2]}`;
  throw new Invalid(`"${address}" is not HOST:PORT, :PORT, https://HOST:PORT, http://HOST:PORT or unix:PATH`);
}
