//! The rules for a Workspace's MCP servers.

use std::collections::HashSet;

use super::Check;
use crate::egress::Rule;
use crate::manifest::McpServer;

impl Check {
    pub(super) fn mcp_servers(&mut self, servers: &[McpServer]) {
        let mut names = HashSet::new();
        for (index, server) in servers.iter().enumerate() {
            let (at, known) = (format!("spec.mcp.servers[{index}]"), self.0.len());
            if self.that(!server.name.is_empty(), format_args!("{at}.name"), "name is required") {
                self.that(names.insert(&server.name), format_args!("{at}.name"), "an earlier server has this name");
            }
            match (server.endpoint.is_empty(), server.command.is_empty()) {
                (false, true) => {
                    self.url(&format!("{at}.endpoint"), &server.endpoint);
                    let has_no_more = server.args.is_empty() && server.env.is_empty() && server.allow.is_empty();
                    self.that(has_no_more, &at, "args, env and allow are only for a server with a command");
                    for (index, header) in server.headers.iter().enumerate() {
                        let at = format!("{at}.headers[{index}]");
                        if self.that(header.identity.is_none(), &at, "give secretKeyRef, not identity") {
                            self.header(&at, header);
                        }
                    }
                }
                (true, false) => {
                    self.no_nul(format_args!("{at}.command"), &server.command);
                    self.arguments(&format!("{at}.args"), &server.args);
                    self.that(server.headers.is_empty(), &at, "headers are only for a server with an endpoint");
                }
                _ => drop(self.that(false, &at, "give either endpoint or command")),
            }
            if self.0.len() == known {
                let rules = server.rules();
                self.parsed(
                    &at,
                    rules.and_then(|rules| rules.iter().try_for_each(|rule| Rule::try_from(rule).map(drop))),
                );
            }
        }
    }
}
