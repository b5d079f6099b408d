# The presets that ax has built in, in the form of `presets` in ax.yaml. The sandbox takes the place of each agent's own
# permission prompts, and the gateway sets the variables that hold the model, its URL and a placeholder for the key.
claude:
  command: claude
  args: [--dangerously-skip-permissions]
  model: anthropic
  env:
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
    CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: "1"
  files:
    # Claude Code asks before it uses a key from a variable, and remembers a key by its last 20 characters.
    .claude.json: |
      {
        "hasCompletedOnboarding": true,
        "customApiKeyResponses": {"approved": ["ax-placeholder-key"], "rejected": []},
        "projects": {"/workspace": {"hasTrustDialogAccepted": true}}
      }
    .claude/settings.json: |
      {"skipDangerousModePermissionPrompt": true}

codex:
  command: codex
  args:
    - --dangerously-bypass-approvals-and-sandbox
    - --config=model="${AX_MODEL}"
    - --config=model_providers.ax.base_url="${OPENAI_BASE_URL}"
  model: openai
  files:
    .codex/config.toml: |
      model_provider = "ax"
      check_for_update_on_startup = false
      analytics.enabled = false
      feedback.enabled = false
      otel.metrics_exporter = "none"
      # These fetch catalogues at each start.
      features.plugins = false
      features.apps = false

      [model_providers.ax]
      name = "ax"
      env_key = "OPENAI_API_KEY"

      [projects."/workspace"]
      trust_level = "trusted"

gemini:
  command: gemini
  args: [--yolo]
  model: google
  files:
    .gemini/settings.json: |
      {
        "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": false}},
        "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
        "privacy": {"usageStatisticsEnabled": false},
        "telemetry": {"enabled": false}
      }
