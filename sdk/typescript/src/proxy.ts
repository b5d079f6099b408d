// Which proxy leads to a server with TLS. The rules are the CLI's, because gRPC's own ignore `HTTPS_PROXY`.

import { BlockList, isIP } from "node:net";
import { isLoopback } from "./access.js";
import { Invalid } from "./errors.js";

/** Returns the target and the further options of a channel to `address`, which is `HOST:PORT`. */
export function route(address: string): [string, Record<string, string>] {
  const [, host = "", port] = /^(.*):(\d+)$/.exec(address.toLowerCase()) ?? [];
  const proxy = variable("HTTPS_PROXY");
  const entries = variable("NO_PROXY").toLowerCase().split(",");
  const bare = (name: string) => name.trim().replace(new RegExp(`:${port}$|[[\\]]`, "g"), "");
  if (!proxy || isLoopback(host) || entries.some((entry) => exempts(bare(entry), host.replace(/[[\]]/g, "")))) {
    return [`dns:${address}`, {}];
  }
  const text = proxy.includes("://") ? proxy : `http://${proxy}`;
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url?.protocol !== "http:") {
    // The variable may hold a password, so it is not quoted.
    throw new Invalid("HTTPS_PROXY is not http://[USER:PASSWORD@]HOST:PORT; check it, or add the server to NO_PROXY");
  }
  const options: Record<string, string> = {
    "grpc.http_connect_target": `dns:${address}`,
    "grpc.default_authority": address,
  };
  if (url.username) options["grpc.http_connect_creds"] = decodeURIComponent(`${url.username}:${url.password}`);
  return [`dns:${url.hostname}:${url.port || 80}`, options];
}

function variable(name: string): string {
  return process.env[name] || process.env[name.toLowerCase()] || "";
}

function exempts(entry: string, host: string): boolean {
  const [network = "", bits] = entry.split("/");
  if (isIP(host) && isIP(network) === isIP(host) && bits) {
    const [family, list] = [isIP(host) === 4 ? "ipv4" : "ipv6", new BlockList()] as const;
    list.addSubnet(network, Number(bits), family);
    return list.check(host, family);
  }
  return entry === "*" || `.${host}`.endsWith(`.${entry.replace(/^[*.]+/, "")}`);
}
