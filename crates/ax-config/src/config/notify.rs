//! The server's default webhook, for runs that have none of their own.

use super::access::web_url;
use crate::yaml::Field;

/// Names the default webhook where ax.yaml does not, or where the URL is a secret.
pub const NOTIFY_URL: &str = "AX_NOTIFY_URL";
const EXPECTED: &str = "an http or https URL without a password, such as https://hooks.example.com/ax";

pub(super) fn read(notify: &Field<'_>) -> Option<String> {
    let [url] = notify.keys(["url"]);
    url.parse(EXPECTED, web_url)
}

/// Reads [`NOTIFY_URL`]. The error does not quote it, because a webhook's path is often its secret.
pub fn notify_url_variable() -> Result<Option<String>, String> {
    let url = std::env::var(NOTIFY_URL).ok().filter(|url| !url.is_empty());
    url.map(|url| web_url(&url).ok_or_else(|| format!("{NOTIFY_URL} must be {EXPECTED}"))).transpose()
}
