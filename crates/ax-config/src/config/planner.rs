//! The `planner` section.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ax_core::endpoint::Api;
use ax_core::model::Provider;
use http::Uri;

use super::host_path;
use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Planner {
    pub provider: Option<Provider>,
    pub model: Option<String>,
    pub base_url: Option<String>,
    pub api: Option<Api>,
    pub temperature: Option<f64>,
    pub max_tokens: Option<u32>,
    pub timeout: Option<Duration>,
    pub system_prompt: Option<String>,
    pub skills_dir: Option<PathBuf>,
    pub max_steps: Option<u32>,
    pub context_tokens: Option<u32>,
}

const TYPES: [(&str, Provider); 4] = [
    ("gemini", Provider::Google),
    ("google", Provider::Google),
    ("anthropic", Provider::Anthropic),
    ("openai", Provider::OpenAi),
];

impl Planner {
    pub(super) fn read(section: &Field<'_>, folder: &Path) -> Self {
        let [kind, max_steps, context_tokens, gemini, anthropic, openai] =
            section.keys(["type", "max_steps", "context_tokens", "gemini", "anthropic", "openai"]);
        let named = kind.choice(&TYPES);
        let mut planner = Self { provider: named, ..Self::default() };
        for (provider, block) in
            [(Provider::Google, gemini), (Provider::Anthropic, anthropic), (Provider::OpenAi, openai)]
        {
            let settings = Self::read_block(&block, provider, folder);
            if settings == Self::default() {
                continue;
            }
            match planner.provider {
                Some(chosen) if chosen != provider && named.is_some() => {
                    block.error("is not the block that planner.type selects; remove it or change planner.type");
                }
                Some(chosen) if chosen != provider => block.error("is a second provider's block; keep only one"),
                _ => planner = Self { provider: Some(provider), ..settings },
            }
        }
        let context_tokens = context_tokens.integer(1000..=u32::MAX);
        Self { max_steps: max_steps.integer(1..=u32::MAX), context_tokens, ..planner }
    }

    fn read_block(block: &Field<'_>, provider: Provider, folder: &Path) -> Self {
        let [model, base_url, api, temperature, max_tokens, timeout, system_prompt, skills_dir] = block.keys([
            "model",
            "base_url",
            "api",
            "temperature",
            "max_tokens",
            "timeout",
            "system_prompt",
            "skills_dir",
        ]);
        if api.is_set() && provider != Provider::OpenAi {
            api.error("is only for openai, which has two APIs; remove it");
        }
        let max_temperature = if provider == Provider::Anthropic { 1.0 } else { 2.0 };
        Self {
            model: model.parse("a model's name", |name| Some(name.into())),
            base_url: base_url
                .parse("a URL that starts with http:// or https://", |url| is_http(url).then(|| url.into())),
            api: api.choice(&[("responses", Api::Responses), ("chat", Api::Chat)]),
            // AX reads a zero as "not set", and its sample files have them.
            temperature: temperature
                .number(0.0..=max_temperature)
                .filter(|value| *value > 0.0 || provider != Provider::Google),
            max_tokens: max_tokens.integer(0..=u32::MAX).filter(|tokens| *tokens > 0),
            timeout: timeout.duration().filter(|timeout| !timeout.is_zero()),
            system_prompt: system_prompt.string(),
            skills_dir: host_path(&skills_dir, folder),
            ..Self::default()
        }
    }
}

pub(super) fn is_http(url: &str) -> bool {
    url.parse::<Uri>().is_ok_and(|uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some_and(|host| !host.is_empty())
    })
}
