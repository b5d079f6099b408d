apiVersion: ax.io/v1alpha1
kind: Task
metadata:
  name: fix-tests
  atespace: team
  labels: {batch: nightly, more: "1"}
  annotations: {example.com/note: "free: text"}
spec:
  suspend: true
  debug: true
  image: python:3.12
  user: "1000:100"
  command: [python3, agent.py, ""]
  env: [{name: LEVEL, value: "3"}]
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {cpu: "2", memory: 1Gi, pids: "100", disk: 5Gi}
  workspaces: [{name: repo, path: /workspace, goal: install the tools, git: [{repo: "https://example.com/a"}]}]
  mounts: [{path: /opt/tools}]
  keepHistory: last=10,daily=30
  searchPath: [/opt/tools/bin]
  copies:
    - {path: /opt/rc, to: /home/agent/.rc, snapshot: abababababababababababababababababababababababababababababababab}
    - {text: "quiet = true", to: /home/agent/.other}
  gateway: {name: pypi}
  allow: ["example.com:443"]
  model: {name: local}
  budget: {tokens: 5000000000, modelCalls: 100, costUSD: 5.5, timeout: 30m}
  idle: {freezeAfter: 5s, suspendAfter: 5m}
  recovery: replay
  retry: {maxRetries: 3, initialBackoff: 1.5s, maxBackoff: 1m, backoffMultiplier: 1.5}
  schedule: {cron: "0 3 * * 1-5", timeZone: Europe/Berlin}
  notify: {url: "https://ci.example.com/hook"}
  sandbox: {runner: /usr/local/bin/ax-task-runner, runtime: gvisor, filesOnly: true}
  config: {more: {steps: 3}, rate: 0.5, strict: true, version: "1.10", list: [null, a]}
  goal: {text: make the tests pass}
---
apiVersion: ax.io/v1alpha1
kind: Workspace
metadata: {name: repo, atespace: team}
spec:
  git: [{name: app, repo: "https://example.com/app.git", branch: v1, dir: src, depth: 1}]
  local: {path: /opt/app, snapshot: abababababababababababababababababababababababababababababababab}
  files:
    - path: docs/AGENTS.md
      content: |
        Be brief.
          Très bref.
  setup: {commands: [npm ci], gateway: {name: npm}, timeout: 20m}
  mcp:
    servers:
      - {name: a, endpoint: "https://example.com/mcp", headers: [{name: X-Key, secretKeyRef: {name: s, key: k}}]}
      - name: b
        command: serve
        args: [-v]
        env: [{name: A, value: b}]
        allow: [example.com]
        approval: never
        toolApproval: {push: always}
    registries: [{provider: google, project: p, query: "mcp.tags:build", servers: [{name: b}]}]
  skills: {registries: [{provider: google, project: p, query: q}], path: /.agents/skills}
  image: node:22
  resources: {limits: {cpu: "1"}}
---
apiVersion: ax.io/v1alpha1
kind: Gateway
metadata: {name: pypi, atespace: team}
spec:
  listeners: [{name: http, port: 8080, protocol: HTTP}]
  egress:
    allowlist:
      hosts:
        - {host: 10.0.0.0/8}
        - host: api.example.com
          port: 443
          methods: [POST]
          paths: ["/repos/*"]
          approval: required
          headers:
            - {name: Authorization, prefix: "Bearer ", secretKeyRef: {name: gh, key: token}}
            - {name: X-Basic, username: git, secretKeyRef: {name: gh, key: token}}
            - {name: X-Identity, identity: {audience: api}}
---
apiVersion: ax.io/v1alpha1
kind: Model
metadata: {name: local, atespace: team}
spec:
  provider: openai
  model: local
  baseUrl: http://127.0.0.1:8000/v1
  secretKey: {name: llm, key: token}
  parameters: {temperature: 0.2, max_tokens: 100}
  pinned: true
  api: responses
  headers:
    - {name: X-Title, value: ax}
    - {name: X-Proxy-Key, prefix: "Bearer ", secretKeyRef: {name: llm, key: token}}
  prices:
    inputPerMillion: 0.5
    outputPerMillion: 1.5
    cacheReadPerMillion: 0.05
    cacheWritePerMillion: 0.625
    longCacheWritePerMillion: 1.25
    perSearch: 0.01
    longPrompt: {aboveTokens: 200000, inputFactor: 2.5, outputFactor: 1.5}
    tierFactors: {fast: 2.5, flex: 0.5, ultrafast: 6.5, us: 1.1}
---
apiVersion: ax.io/v1alpha1
kind: Secret
metadata: {name: llm, atespace: team}
stringData: {token: hunter2}
keys: [older]
