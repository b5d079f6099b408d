//! Asks a provider which models it has, to help a user whose model is gone.

use std::time::Duration;

use ax_core::Timestamp;
use ax_core::catalog::Catalog;
use ax_core::model::{ModelName, Provider};
use reqwest::Client;
use serde_json::Value;

use super::failure::{quote, read_body};
use super::{Request, items_of};

const MAX_NAMES: usize = 20;
const MAX_BYTES: usize = 4 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the names of the provider's models for an error message, or `None` if it lists none.
pub(super) async fn other_models(client: &Client, request: &Request<'_>) -> Option<String> {
    let provider = request.model.provider;
    let target = match provider {
        Provider::Google => "/v1beta/models?pageSize=1000",
        Provider::Anthropic => "/v1/models?limit=1000",
        Provider::OpenAi => "/models",
    };
    let asking = client.get(request.url(target).ok()?).headers(request.headers().ok()?).timeout(TIMEOUT);
    let mut response = asking.send().await.ok()?.error_for_status().ok()?;
    let list: Value = serde_json::from_str(&read_body(&mut response, MAX_BYTES, TIMEOUT).await).ok()?;
    describe(&list, request.model, Timestamp::now()).map(|names| quote(&names, request))
}

fn describe(list: &Value, gone: &ModelName, now: Timestamp) -> Option<String> {
    let provider = gone.provider;
    let is_served = |model: &&Value| model["shutdown_date"].as_str().is_none_or(|day| day > now.to_string().as_str());
    let models = items_of(&list[if provider == Provider::Google { "models" } else { "data" }]).iter().filter(is_served);
    let names = models.filter_map(|model| model["id"].as_str().or(model["name"].as_str()));
    let mut names: Vec<_> = names.map(|name| name.strip_prefix("models/").unwrap_or(name)).collect();
    names.retain(|name| *name != gone.name);
    // Providers list their speech and image models too, so the models that ax knows to write text are put first.
    names.sort_by_cached_key(|name| {
        let prices = Catalog::default().facts(&ModelName { provider, name: (*name).into() }, now).prices;
        prices.is_none_or(|prices| prices.output_per_million <= 0.0)
    });
    let more = names.split_off(names.len().min(MAX_NAMES)).len();
    let rest = if more == 0 { String::new() } else { format!(" and {more} more") };
    (!names.is_empty()).then(|| names.join(", ") + &rest)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_long_list_starts_with_known_models_and_leaves_out_those_that_are_shut_down() {
        let mut models: Vec<_> = (0..30).map(|number| json!({"id": format!("voice-{number}")})).collect();
        models.insert(0, json!({"id": "o3", "shutdown_date": "2026-12-11"}));
        models.extend([json!({"id": "gpt-5"}), json!({"id": "gpt-5.4-nano", "shutdown_date": "2027-04-01"})]);
        let (gone, now) = ("openai/gpt-5".parse().unwrap(), "2026-12-31T00:00:00Z".parse().unwrap());
        let names = describe(&json!({"data": models}), &gone, now).unwrap();
        assert!(names.starts_with("gpt-5.4-nano, voice-0, ") && names.ends_with("voice-18 and 11 more"), "{names}");
    }
}
