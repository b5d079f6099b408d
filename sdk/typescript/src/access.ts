// How a client recognises a server, and proves who it is.

import { readFileSync } from "node:fs";
import { isIPv4 } from "node:net";
import { resolve } from "node:path";
import { type ChannelCredentials, credentials } from "@grpc/grpc-js";
import { Invalid } from "./errors.js";

export interface AccessOptions {
  /** A token, or a function that is asked for one before each call. The default is `AX_TOKEN`. */
  token?: string | (() => string | Promise<string>);
  /** The authorities to trust, in PEM. The default is `AX_CA_FILE`, or else the usual ones. */
  caFile?: string;
  /** A client certificate, in PEM. The default is `AX_CERT_FILE`. */
  certFile?: string;
  /** Its key. The default is `AX_KEY_FILE`. */
  keyFile?: string;
}

export class Access {
  readonly #token: AccessOptions["token"];
  readonly #files = { AX_CA_FILE: "", AX_CERT_FILE: "", AX_KEY_FILE: "" };

  /** Fills in from the environment, and refuses what would be sent in the clear or not used. */
  constructor(address: string | undefined, { token, caFile, certFile, keyFile }: AccessOptions) {
    const hasTls = address?.startsWith("https://");
    if (!hasTls && (caFile || certFile || keyFile)) {
      throw new Invalid("certificates are for TLS: start the server's address with https://");
    }
    if (!address || address.startsWith("unix:")) {
      if (token) throw new Invalid("a token is for a server's port: name that in server or AX_SERVER");
      return;
    }
    const { env } = process;
    this.#token = token || env.AX_TOKEN;
    if (!hasTls) {
      if (this.#token && !isLoopback(address.replace(/:\d+$/, ""))) {
        throw new Invalid(`a token is not sent to ${address} without TLS; write https://${address}`);
      }
      return;
    }
    const [cert, key] = certFile || keyFile ? [certFile, keyFile] : [env.AX_CERT_FILE, env.AX_KEY_FILE];
    if (!cert !== !key) throw new Invalid("give both a client certificate and its key, or neither");
    const absolute = (path?: string) => (path ? resolve(path) : "");
    this.#files = {
      AX_CA_FILE: absolute(caFile || env.AX_CA_FILE),
      AX_CERT_FILE: absolute(cert),
      AX_KEY_FILE: absolute(key),
    };
  }

  /** The token to send now, which is empty if there is none. No error quotes it. */
  async token(): Promise<string> {
    if (!this.#token) return "";
    const token = (typeof this.#token === "function" ? await this.#token() : this.#token).trim();
    if (!/^[!-~]+$/.test(token)) throw new Invalid("the token is not one word");
    return token;
  }

  tls(): ChannelCredentials {
    const files = this.#files;
    return credentials.createSsl(pem(files.AX_CA_FILE), pem(files.AX_KEY_FILE), pem(files.AX_CERT_FILE));
  }

  /** The same settings, for the `ax` binary. */
  async variables(): Promise<Record<string, string>> {
    return { ...this.#files, AX_TOKEN: await this.token() };
  }
}

function pem(path: string): Buffer | null {
  if (!path) return null;
  let text: string;
  try {
    text = readFileSync(path, "utf8");
  } catch (error) {
    throw new Invalid(`cannot read ${path}: ${(error as Error).message}`);
  }
  if (!text.includes("-----BEGIN ")) throw new Invalid(`${path} is not in PEM`);
  return Buffer.from(text.trimStart());
}

export function isLoopback(host: string): boolean {
  return host === "localhost" || host === "[::1]" || (isIPv4(host) && host.startsWith("127."));
}
