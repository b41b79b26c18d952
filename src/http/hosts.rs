//! A web page can have its own name point at this machine. The browser then takes the server for the
//! page's origin, and only the `Host` header tells. So a call without a key must use a local name.

use std::net::{IpAddr, Ipv6Addr};

use axum::http::{HeaderMap, header};

use super::error::{ApiError, ApiResult};

/// The names under which the server answers a call that needs no key.
pub enum Hosts {
    Any,
    /// Addresses, `localhost` and the names below it, and these.
    LocalAnd(Vec<String>),
}

impl Hosts {
    /// A server on the network has names that it cannot know, unless they are `listed`.
    pub fn new(address: IpAddr, listed: Vec<String>) -> Self {
        let is_unbounded = listed.is_empty() && !address.to_canonical().is_loopback();
        if is_unbounded || listed.iter().any(|name| name == "*") {
            return Self::Any;
        }
        Self::LocalAnd(listed.iter().map(|name| canonical(name)).collect())
    }

    /// A request without the header is no browser's.
    pub fn check(&self, headers: &HeaderMap) -> ApiResult<()> {
        let Self::LocalAnd(listed) = self else { return Ok(()) };
        for host in headers.get_all(header::HOST) {
            let name = canonical(without_port(&String::from_utf8_lossy(host.as_bytes())));
            if !is_local(&name) && !listed.contains(&name) {
                return Err(ApiError::forbidden(format!(
                    "calls without a key are refused under the name {:?}; use localhost or an \
                     address, or list the name with --allowed-host",
                    format!("{name:.255}")
                )));
            }
        }
        Ok(())
    }
}

fn without_port(host: &str) -> &str {
    match host.rsplit_once(':') {
        Some((name, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => name,
        _ => host,
    }
}

fn canonical(name: &str) -> String {
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

/// No name server has a say in where these lead.
fn is_local(name: &str) -> bool {
    let in_brackets = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
    name == "localhost"
        || name.ends_with(".localhost")
        || name.parse::<IpAddr>().is_ok()
        || in_brackets.is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

#[test]
fn a_server_on_the_network_checks_names_only_once_some_are_listed() {
    let headers = HeaderMap::from_iter([(header::HOST, "pod.example".parse().unwrap())]);
    let admits = |address: &str, listed: &[&str]| {
        let listed = listed.iter().map(|&name| name.to_owned()).collect();
        Hosts::new(address.parse().unwrap(), listed).check(&headers).is_ok()
    };
    assert!(admits("0.0.0.0", &[]) && admits("::1", &["*"]));
    assert!(!admits("0.0.0.0", &["other.example"]));
    assert!(!admits("::1", &[]) && !admits("::ffff:127.0.0.1", &[]));
}
