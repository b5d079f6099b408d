//! Keeps other sites in the same browser from reading or acting, and keeps what agents wrote from becoming code.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

/// With `trusted-types 'none'` the browser refuses every way of turning a string into markup or code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

/// The host names by which a browser may reach the pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hosts {
    /// Only names that no other site can point at this machine: IP addresses, and names without a dot such as
    /// `localhost`.
    Unforgeable,
    /// Any name. This is safe only if the server authenticates every caller, because DNS rebinding then gains a site
    /// nothing.
    Any,
}

pub async fn guard(State(hosts): State<Hosts>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let text = |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    let authority = request.uri().authority().map(Authority::as_str).or(text(header::HOST)).unwrap_or_default();
    let mut response = match check(hosts, authority, text(header::ORIGIN)) {
        Ok(()) => next.run(request).await,
        Err(why) => (StatusCode::FORBIDDEN, why).into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn check(hosts: Hosts, authority: &str, origin: Option<&str>) -> Result<(), &'static str> {
    let unforgeable = |authority: Authority| {
        !authority.host().contains('.') || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    if hosts == Hosts::Unforgeable && !authority.parse().is_ok_and(unforgeable) {
        return Err("without authentication, ax answers only to localhost or to an IP address; use one of those\n");
    }
    let same = |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(authority));
    if origin.is_some_and(|origin| !same(origin)) {
        return Err("the request comes from another site; a proxy in front of ax must pass the Host header on\n");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_a_site_could_own_needs_authentication() {
        for host in ["localhost", "localhost:8494", "127.0.0.1:1", "[::1]:8494", "[::ffff:10.0.0.1]", "ax:8494"] {
            assert_eq!(check(Hosts::Unforgeable, host, None), Ok(()), "{host}");
        }
        for host in ["", "site.example", "localhost.site.example:8494", "127.0.0.1.site.example", "localhost."] {
            assert!(check(Hosts::Unforgeable, host, None).is_err(), "{host}");
        }
        assert_eq!(check(Hosts::Any, "ax.example", Some("https://ax.example")), Ok(()));
    }

    #[test]
    fn another_origin_is_refused_even_on_the_same_machine() {
        for origin in ["null", "", "http://localhost:3000", "http://localhost", "http://localhost:8494.site.example"] {
            assert!(check(Hosts::Any, "localhost:8494", Some(origin)).is_err(), "{origin}");
        }
    }
}
