//! Which redirects are followed for MCP servers and A2A agents, whose requests may carry credentials.

use reqwest::redirect::{Attempt, Policy};
use reqwest::{StatusCode, Url};

pub const MAX_REDIRECTS: usize = 5;

/// Returns a policy that follows 307 and 308, which keep the method and the body, within the origin. A redirect to
/// another origin fails the request, and its URL is passed to `elsewhere`.
pub(crate) fn within_origin(elsewhere: impl Fn(&Url) + Send + Sync + 'static) -> Policy {
    Policy::custom(move |attempt: Attempt<'_>| {
        let (to, status) = (attempt.url().clone(), attempt.status());
        let place = format!("{}{}", to.origin().ascii_serialization(), to.path());
        if !matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
            attempt.error(format!("it answered {status} for {place}, and only 307 and 308 are followed; use that URL"))
        } else if attempt.previous().len() > MAX_REDIRECTS {
            attempt.error(format!("it redirected more than {MAX_REDIRECTS} times"))
        } else if attempt.previous().iter().all(|from| from.origin() == to.origin()) {
            attempt.follow()
        } else {
            elsewhere(&to);
            attempt.error(format!("it redirects to another origin, {place}; use that URL if you trust it"))
        }
    })
}

/// Returns whether a client that was given `from` may connect again at `to`, which has another origin.
pub fn may_follow(from: &Url, to: &Url, has_credentials: bool) -> bool {
    let is_upgrade = from.host() == to.host() && from.port().is_none() && to.port().is_none();
    match (from.scheme(), to.scheme()) {
        ("http", "https") => is_upgrade || !has_credentials,
        ("http", "http") | ("https", "https") => !has_credentials,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_stay_with_their_host_and_tls_is_never_given_up() {
        for (from, to, without, with) in [
            ("http://a.test/mcp", "https://a.test/mcp", true, true),
            ("http://a.test/mcp", "https://a.test:8443/mcp", true, false),
            ("https://a.test/mcp", "https://b.test/mcp", true, false),
            ("https://a.test/mcp", "http://a.test/mcp", false, false),
            ("http://a.test/mcp", "file:///etc/passwd", false, false),
        ] {
            let (from, to) = (from.parse().unwrap(), to.parse().unwrap());
            assert_eq!([false, true].map(|credentials| may_follow(&from, &to, credentials)), [without, with], "{to}");
        }
    }
}
