//! Every key that a manifest may have, in every spelling. The reader and the JSON Schema both follow this table.

use ax_core::id::{Atespace, ParseError, SnapshotId};
use ax_core::keep_history::KeepHistory;
use ax_core::quantity::{Quantity, Span};
use ax_core::resource::{API_VERSION, Kind};

use Shape::*;

/// A key's name, the shape of its value, and the description that an editor shows.
pub(super) struct Key(
    pub(super) &'static str,
    pub(super) Shape,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the schema has descriptions"))] pub(super) &'static str,
);

pub(super) enum Shape {
    /// Any scalar, as it was written.
    Text,
    /// Text that the function accepts.
    Parsed(fn(&str) -> Result<(), ParseError>),
    /// Text that starts from the manifest's folder if it is a relative path.
    HostPath,
    /// A URL, or else a `HostPath`.
    Repository,
    /// Text in which a relative path of an OCI layout or an archive starts from the manifest's folder.
    Image,
    Choice(&'static [&'static str]),
    Flag,
    /// A whole number from zero to this limit.
    Whole(u64),
    Number,
    List(&'static Shape),
    Map(&'static [Key]),
    /// A mapping with these keys, or else the other shape.
    MapOr(&'static [Key], &'static Shape),
    /// Any keys, each with text.
    Texts,
    /// Like `Texts`, but no error quotes a value.
    Secrets,
    /// Any mapping.
    Free,
    /// A Task's spec with `{{field}}` in its values, which are kept as they were written and checked for each case.
    Template,
    /// A key that a server adds to a document. It is dropped.
    Output,
    /// A key of Google's AX that ax does not support, with advice on what to do instead.
    Refused(&'static str),
}

pub(super) const KINDS: [(&str, Kind, &[Key]); 6] = [
    ("Task", Kind::Task, &[VERSION, METADATA, Key("spec", TASK, "A command in a sandbox.")]),
    ("Sandbox", Kind::Sandbox, &[VERSION, METADATA, Key("spec", TASK, "A sandbox that waits for commands.")]),
    ("Workspace", Kind::Workspace, &[VERSION, METADATA, Key("spec", WORKSPACE, "Files that Tasks start from.")]),
    ("Gateway", Kind::Gateway, &[VERSION, METADATA, Key("spec", GATEWAY, "A sandbox's ways in and out.")]),
    ("Model", Kind::Model, &[VERSION, METADATA, Key("spec", MODEL, "A model, and how to reach it.")]),
    ("Secret", Kind::Secret, SECRET),
];

pub(super) const BATCH: &[Key] = &[VERSION, METADATA, Key("spec", EACH, "A Task for each attempt at each case.")];

const EACH: Shape = Map(&[
    Key("each", HostPath, "The cases: a .jsonl or .csv file, or lines of text."),
    Key("id", Text, "The field that names a case."),
    Key("show", STRINGS, "The fields that the agent gets. By default none with a verifier, and otherwise all."),
    Key("attempts", INT32, "How often each case is run."),
    Key("parallel", INT32, "How many attempts run at once. 8 by default."),
    Key("dir", Text, "A folder to copy in as /workspace. It may have {{field}}."),
    Key(
        "verify",
        Map(&[
            Key("command", Text, "A line for the shell."),
            Key("timeout", SPAN, "1h by default."),
            Key(
                "copies",
                List(&Map(&[Key("path", Text, "On the host."), Key("to", Text, "An absolute path in the sandbox.")])),
                "Files that only the verifier gets. Both paths may have {{field}}.",
            ),
        ]),
        "Grades each attempt, in a fresh sandbox on its last files.",
    ),
    Key("template", Template, "A Task's spec. Any value but the command may have {{field}}."),
]);

const STRINGS: Shape = List(&Text);
const PORT: Shape = Whole(65535);
const INT32: Shape = Whole(i32::MAX as u64);
const COUNT: Shape = Whole(1 << 53);
const QUANTITY: Shape = Parsed(|text| text.parse::<Quantity>().map(drop));
const SPAN: Shape = Parsed(|text| text.parse::<Span>().map(drop));
const ATESPACE: Shape = Parsed(|text| text.parse::<Atespace>().map(drop));
const REFERENCE: Shape = Map(&[Key("name", Text, "In the same atespace.")]);
const SECRET_KEY: &[Key] = &[Key("name", Text, "A Secret in the same atespace."), Key("key", Text, "One of its keys.")];
const SNAPSHOT: Key = Key("snapshot", Parsed(|text| text.parse::<SnapshotId>().map(drop)), "Set by `ax apply`.");
const VERSION: Key = Key("apiVersion", Choice(&[API_VERSION]), "");

const METADATA: Key = Key(
    "metadata",
    Map(&[
        Key("name", Text, "1 to 63 lower-case letters, digits and inner hyphens."),
        Key("atespace", ATESPACE, "The tenant. By default, that of -a."),
        Key("labels", Texts, "For selectors."),
        Key("annotations", Texts, "Free notes."),
        Key("namespace", ATESPACE, "Another spelling of atespace."),
        Key("uid", Output, ""),
        Key("creationTimestamp", Output, ""),
        Key("createTime", Output, ""),
        Key("updateTime", Output, ""),
        Key("deleteTime", Output, ""),
        Key("owner", Output, ""),
    ]),
    "",
);

const IMAGE: Key = Key("image", Shape::Image, "An OCI image. Without one, the sandbox has the host's /usr, read-only.");
const CPU: Key = Key("cpu", QUANTITY, "Cores, such as 2 or 500m.");
const MEMORY: Key = Key("memory", QUANTITY, "Such as 512Mi or 4Gi.");
const LIMITS: Shape =
    Map(&[CPU, MEMORY, Key("pids", QUANTITY, "Processes and threads."), Key("disk", QUANTITY, "Such as 10Gi.")]);
const RESOURCES: Key = Key(
    "resources",
    Map(&[
        Key("requests", Map(&[CPU, MEMORY]), "What the queue sets aside."),
        Key("limits", LIMITS, "The most it may use."),
    ]),
    "",
);
const PROFILE: Key = Key(
    "profile",
    Map(&[IMAGE, RESOURCES, Key("ateTemplate", Refused("ax has no templates; name an image"), "")]),
    "Another place for image and resources.",
);

const BINDING: Shape = Map(&[
    Key("name", Text, "A Workspace in the same atespace."),
    Key("path", Text, "Where the command sees it."),
    Key("goal", Text, "An instruction for setting it up."),
    Key("git", REPOSITORIES, "Repositories to clone in place of the Workspace's own. With these, it needs no name."),
]);

pub(super) const BUDGET: Shape = Map(&[
    Key("timeout", SPAN, "From the first start, such as 30m."),
    Key("tokens", COUNT, ""),
    Key("modelCalls", COUNT, ""),
    Key("costUSD", Number, ""),
]);

pub(super) const COPIES: Shape = List(&Map(&[
    Key("path", HostPath, "On the host. Owner only."),
    Key("text", Text, "The content, in place of a path."),
    Key("to", Text, "Below /home/agent, which stands for the home of the run's user."),
    SNAPSHOT,
]));

pub(super) const TASK: Shape = Map(&[
    Key("command", STRINGS, "A program and its arguments. No shell reads them."),
    IMAGE,
    Key(
        "user",
        Text,
        "Who runs commands, as NAME or UID, with :GROUP or :GID. By default the image's User, and without an image agent.",
    ),
    Key("snapshot", Text, "A Snapshot in the same atespace, which has the first files and the image."),
    Key("env", List(&Map(&[Key("name", Text, ""), Key("value", Text, "")])), "Variables for the command."),
    RESOURCES,
    Key("workspaces", List(&BINDING), "The command starts in the first. A path is /workspace/NAME by default."),
    Key("mounts", List(&Map(&[Key("path", HostPath, "")])), "Host paths, read-only at the same path. Owner only."),
    Key(
        "keepHistory",
        Parsed(|text| text.parse::<KeepHistory>().map(drop)),
        "Which past steps keep their files: 10, 7d, last=10,daily=30 or all. By default the server's rule.",
    ),
    Key("searchPath", STRINGS, "Folders that come before the rest of PATH."),
    Key("copies", COPIES, "Files to put into the sandbox's home folder."),
    Key("gateway", REFERENCE, "Without one there is no network."),
    Key("allow", STRINGS, "HOST[:PORT] rules that need no Gateway."),
    Key("model", Map(&[Key("name", Text, "A Model, or PROVIDER/NAME.")]), "Reached through the gateway."),
    Key("budget", BUDGET, ""),
    Key("suspend", Flag, "Keeps the Task from running."),
    Key("debug", Flag, "Allows `ax ssh`."),
    Key("idle", Map(&[Key("freezeAfter", SPAN, ""), Key("suspendAfter", SPAN, "")]), ""),
    Key("recovery", Choice(&["restart", "replay", "manual"]), "What becomes of a command that a crash cut off."),
    Key(
        "retry",
        Map(&[
            Key("maxRetries", INT32, "How many failures in a row are retried."),
            Key("initialBackoff", SPAN, "1s by default."),
            Key("maxBackoff", SPAN, "5m by default."),
            Key("backoffMultiplier", Number, "2 by default."),
        ]),
        "Runs a failed command again.",
    ),
    Key(
        "schedule",
        Map(&[
            Key("cron", Text, "Minute, hour, day, month and weekday, such as 0 3 * * *."),
            Key("timeZone", Text, "An IANA name, such as Europe/Berlin. UTC by default."),
        ]),
        "Runs the command again and again on its last files, each time with the whole budget.",
    ),
    Key("ttl", SPAN, "For a Sandbox: how long after its creation it ends."),
    Key("onExpiry", Choice(&["end", "pause", "suspend"]), "For a Sandbox: what happens when its ttl has run out."),
    Key("paused", Flag, "For a Sandbox: it rests, and loses no process."),
    Key("notify", Map(&[Key("url", Text, "")]), "Where the outcome is posted, and each wait for a person."),
    Key(
        "sandbox",
        Map(&[
            Key("runner", Text, "A program in the image, run as PID 1."),
            Key("runtime", Text, "native, gvisor, runc, or one that the operator has added."),
            Key("filesOnly", Flag, "Under gVisor, a suspension keeps no memory."),
        ]),
        "",
    ),
    Key("config", Free, "For the command, in AX_TASK_YAML."),
    Key("goal", Map(&[Key("text", Text, "")]), "For the command, in AX_TASK_YAML."),
    Key("commands", STRINGS, "Another spelling of command: one program and its arguments."),
    Key("workspace", BINDING, "A single binding, at /workspace by default."),
    PROFILE,
    Key("sessionId", Text, "Kept as the annotation ax.io/session-id."),
]);

const REPOSITORIES: Shape = List(&Map(&[
    Key("repo", Repository, "A URL, or for the owner a folder."),
    Key("name", Text, "The folder's name."),
    Key("branch", Text, "A branch, a tag or a commit. By default, the remote's HEAD."),
    Key("dir", Text, "Where in the workspace it goes."),
    Key("depth", INT32, "Zero for the whole history."),
    Key("ref", Text, "Another spelling of branch."),
]));
const GIT: Key = Key("git", REPOSITORIES, "Repositories to clone.");
const FILES: Key =
    Key("files", List(&Map(&[Key("path", Text, "Relative to the workspace."), Key("content", Text, "")])), "");
const PROVIDER: Key = Key("provider", Text, "");
const PROJECT: Key = Key("project", Text, "");
const QUERY: Key = Key("query", Text, "");
const SKILLS: Key =
    Key("skills", Map(&[Key("registries", List(&Map(&[PROVIDER, PROJECT, QUERY])), ""), Key("path", Text, "")]), "");
const SERVERS: Shape = List(&Map(&[
    Key("name", Text, ""),
    Key("endpoint", Text, "The URL of a server that speaks streamable HTTP."),
    Key("headers", List(&HEADER), "For the endpoint. They are added outside the sandbox."),
    Key("command", Text, "A program that speaks MCP on its standard streams."),
    Key("args", STRINGS, ""),
    Key("env", List(&Map(&[Key("name", Text, ""), Key("value", Text, "")])), "Variables for the command."),
    Key("allow", STRINGS, "HOST[:PORT] rules for the command."),
    Key("approval", Choice(&["always", "never"]), "Whether the planner asks before a call. always by default."),
    Key("toolApproval", Texts, "always or never, for single tools."),
]));
const MCP: &[Key] = &[
    Key("servers", SERVERS, ""),
    Key("registries", List(&Map(&[PROVIDER, PROJECT, QUERY, Key("servers", SERVERS, "")])), ""),
];

const WORKSPACE: Shape = Map(&[
    FILES,
    Key("local", Map(&[Key("path", HostPath, ""), SNAPSHOT]), "A folder that `ax apply` uploads. Owner only."),
    GIT,
    Key(
        "setup",
        Map(&[
            Key("commands", STRINGS, "Shell commands."),
            Key("gateway", REFERENCE, "For cloning and setup. By default, the Task's."),
            Key("timeout", SPAN, "Of each step."),
            GIT,
            FILES,
            SKILLS,
        ]),
        "",
    ),
    Key("mcp", MapOr(MCP, &SERVERS), ""),
    SKILLS,
    IMAGE,
    RESOURCES,
    PROFILE,
]);

const PREFIX: Key = Key("prefix", Text, "Put before the value, such as \"Bearer \".");
const HEADER: Shape = Map(&[
    Key("name", Text, ""),
    PREFIX,
    Key("username", Text, "Sends the Secret as this user's password, by HTTP Basic authentication."),
    Key("secretKeyRef", Map(SECRET_KEY), ""),
    Key("identity", Map(&[Key("audience", Text, "")]), "The run's own token."),
]);
const HOST_RULE: Shape = Map(&[
    Key("host", Text, "example.com, *.example.com, *, an address or a CIDR block."),
    Key("port", PORT, "Any by default."),
    Key("methods", STRINGS, ""),
    Key("paths", STRINGS, ""),
    Key("approval", Choice(&["none", "required"]), ""),
    Key("headers", List(&HEADER), "Added outside the sandbox."),
]);
const HOSTNAMES: Key = Key("hostnames", STRINGS, "");
const PORTS: Key = Key("ports", Map(&[Key("all", Map(&[]), ""), Key("numbers", List(&PORT), "")]), "");
const REPLACED_HEADER: Shape = Map(&[
    Key("header", Text, ""),
    PREFIX,
    Key("credentialUri", Text, "ate-secret://k8s.io/default/NAMESPACE/SECRET/KEY, of a Secret in this atespace"),
    Key("actorJwt", Refused("write the rule under egress.allowlist.hosts, with a header that has identity"), ""),
]);
const HTTP_RULE: Shape =
    Map(&[HOSTNAMES, PORTS, Key("effects", Map(&[Key("replaceHeaders", List(&REPLACED_HEADER), "")]), "")]);
const EGRESS_RULE: Shape = Map(&[
    Key("http", HTTP_RULE, "Port 80 by default."),
    Key("https", HTTP_RULE, "Port 443 by default."),
    Key("tlsPassthrough", Map(&[HOSTNAMES, PORTS]), ""),
]);

const GATEWAY: Shape = Map(&[
    Key("listeners", List(&Map(&[Key("name", Text, ""), Key("port", PORT, ""), Key("protocol", Text, "")])), ""),
    Key("egress", MapOr(&[Key("allowlist", Map(&[Key("hosts", List(&HOST_RULE), "")]), "")], &List(&EGRESS_RULE)), ""),
]);

const OLD_SECRET_KEY: Key = Key("secretKeyRef", Map(SECRET_KEY), "Another spelling of secretKey.");
const MODEL_HEADER: Shape =
    Map(&[Key("name", Text, ""), Key("value", Text, ""), PREFIX, Key("secretKeyRef", Map(SECRET_KEY), "")]);
const PRICES: Shape = Map(&[
    Key("inputPerMillion", Number, ""),
    Key("outputPerMillion", Number, ""),
    Key("cacheReadPerMillion", Number, "The input price by default."),
    Key("cacheWritePerMillion", Number, "The input price by default."),
    Key("longCacheWritePerMillion", Number, "For an entry that is kept for an hour or more."),
    Key("perSearch", Number, "For one search of the web by the provider's own tool."),
    Key(
        "longPrompt",
        Map(&[Key("aboveTokens", COUNT, ""), Key("inputFactor", Number, ""), Key("outputFactor", Number, "")]),
        "A surcharge on the whole of a call with a longer prompt.",
    ),
    Key(
        "tierFactors",
        Map(&[Key("fast", Number, ""), Key("ultrafast", Number, ""), Key("flex", Number, ""), Key("us", Number, "")]),
        "What the way in which a call was served multiplies its cost by.",
    ),
]);
const MODEL: Shape = Map(&[
    Key("provider", Choice(&["google", "anthropic", "openai"]), "google by default."),
    Key("model", Text, "The provider's name for it."),
    Key("baseUrl", Text, "By default, the provider's own."),
    Key("api", Choice(&["responses", "chat"]), "For openai: responses at OpenAI itself, and otherwise chat."),
    Key("secretKey", MapOr(SECRET_KEY, &Text), "Where the key is."),
    Key("headers", List(&MODEL_HEADER), "Added to every call, outside the sandbox."),
    Key("parameters", Free, "Merged into a conversation's requests."),
    Key("pinned", Flag, "Forbids the provider's other models."),
    Key("prices", PRICES, "In US dollars. Without both an input and an output price, they amend the table of models."),
    OLD_SECRET_KEY,
    Key("apiKey", Map(&[OLD_SECRET_KEY]), ""),
]);

const SECRET: &[Key] = &[
    Key("apiVersion", Choice(&[API_VERSION, "v1"]), ""),
    METADATA,
    Key("stringData", Secrets, "Keys and their values."),
    Key("data", Secrets, "As stringData, in base64."),
    Key("keys", STRINGS, "Keys that keep their stored values."),
    Key("type", Choice(&["Opaque"]), ""),
];
