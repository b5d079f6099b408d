# The presets that ax has built in, in the form of `presets` in ax.yaml. The sandbox takes the place of each agent's own
# permission prompts, and the gateway sets the variables that hold the model, its URL and a placeholder for the key.
claude:
  command: claude
  args:
    - --dangerously-skip-permissions
    # Variables in the user's settings, or in the project's, would win over the sandbox's.
    - '--settings={"env": {"ANTHROPIC_BASE_URL": "${ANTHROPIC_BASE_URL}", "ANTHROPIC_MODEL": "${ANTHROPIC_MODEL}"}}'
  model: anthropic
  env:
    # Without this, Claude Code refuses to skip its prompts as root, which it is in most images.
    IS_SANDBOX: "1"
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
    # These are arguments so that they hold with a copy of the user's config.toml.
    - --config=model_provider="ax"
    - --config=model_providers.ax={name="ax",env_key="OPENAI_API_KEY",base_url="${OPENAI_BASE_URL}"}
    - --config=projects={"/workspace"={trust_level="trusted"}}
    - --config=check_for_update_on_startup=false
    - --config=analytics.enabled=false
    - --config=feedback.enabled=false
    - --config=otel.metrics_exporter="none"
    # These fetch catalogues at each start.
    - --config=features.plugins=false
    - --config=features.apps=false
  model: openai
  files:
    # Codex needs its folder to exist.
    .codex/config.toml: "\n"

gemini:
  command: gemini
  args: [--yolo]
  model: google
  files:
    # Gemini CLI ignores a system settings file that root does not own, so these go in the user's.
    # It swaps some models for newer ones in two places. `modelIdResolutions` turns off the first. The second has no
    # setting, and compares whole names, so those three names end in a tab, which is dropped when the URL is parsed.
    .gemini/settings.json: |
      {
        "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": false}},
        "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
        "privacy": {"usageStatisticsEnabled": false},
        "telemetry": {"enabled": false},
        "experimental": {"dynamicModelConfiguration": true},
        "modelConfigs": {
          "modelIdResolutions": {
            "gemini-3.5-flash": {"default": "gemini-3.5-flash\t", "contexts": []},
            "gemini-3-flash": {"default": "gemini-3-flash\t", "contexts": []},
            "gemini-3.1-flash-lite": {"default": "gemini-3.1-flash-lite\t", "contexts": []},
            "gemini-2.5-flash": {"default": "gemini-2.5-flash", "contexts": []},
            "gemini-3-flash-preview": {"default": "gemini-3-flash-preview", "contexts": []},
            "gemini-3-pro-preview": {"default": "gemini-3-pro-preview", "contexts": []},
            "gemini-3.1-pro-preview": {"default": "gemini-3.1-pro-preview", "contexts": []}
          },
          "modelDefinitions": {
            "gemini-3.5-flash\t": {"tier": "flash", "family": "gemini-3", "features": {"multimodalToolUse": true}},
            "gemini-3-flash\t": {"tier": "flash", "family": "gemini-3", "features": {"multimodalToolUse": true}},
            "gemini-3.1-flash-lite\t": {"tier": "flash-lite", "family": "gemini-3", "features": {"multimodalToolUse": true}}
          },
          "customAliases": {
            "gemini-3.5-flash\t": {"extends": "chat-base-3", "modelConfig": {"model": "gemini-3.5-flash\t"}},
            "gemini-3-flash\t": {"extends": "chat-base-3", "modelConfig": {"model": "gemini-3-flash\t"}},
            "gemini-3.1-flash-lite\t": {"extends": "chat-base-3", "modelConfig": {"model": "gemini-3.1-flash-lite\t"}}
          }
        }
      }
