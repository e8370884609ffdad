//! Which proxy a URL takes, by the rules of Python's HTTP clients. ureq's own rules ignore the URL's scheme.

use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

#[derive(Clone)]
pub(super) struct Proxies {
    http: Option<String>,
    https: Option<String>,
    exempt: String,
}

impl Proxies {
    /// A name in lower case wins over the same in upper case, even if it is empty.
    pub fn new(lookup: impl Fn(&str) -> Option<String>) -> Proxies {
        let value = |name: &str| lookup(name).or_else(|| lookup(&name.to_uppercase())).filter(|it| !it.is_empty());
        Proxies {
            http: value("http_proxy").or_else(|| value("all_proxy")),
            https: value("https_proxy").or_else(|| value("all_proxy")),
            exempt: value("no_proxy").unwrap_or_default().to_lowercase(),
        }
    }

    /// The error does not quote the proxy's address, which may hold a password.
    pub fn for_url(&self, url: &Uri) -> Result<Option<Proxy>, &'static str> {
        let address = if url.scheme_str() == Some("https") { &self.https } else { &self.http };
        let Some(address) = address.as_ref().filter(|_| !self.exempts(url)) else { return Ok(None) };
        match Proxy::new(address) {
            Ok(proxy) if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) => Ok(Some(proxy)),
            _ => Err("the proxy's variable holds no http:// or https:// address, and SOCKS is not supported"),
        }
    }

    fn exempts(&self, url: &Uri) -> bool {
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
        let with_port = url.port().map(|port| format!("{host}:{port}"));
        self.exempt.split(',').map(str::trim).filter(|entry| !entry.is_empty()).any(|entry| {
            let entry = entry.split_once("://").map_or(entry, |(_, rest)| rest);
            let below = format!(".{}", entry.trim_start_matches(['*', '.']));
            entry == "*" || with_port.iter().chain([&host]).any(|name| name == entry || name.ends_with(&below))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &str, url: &str) -> Result<Option<String>, &'static str> {
        let lookup = |name: &str| variables.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let proxy = Proxies::new(|name| lookup(name).map(str::to_owned)).for_url(&url.parse().unwrap())?;
        Ok(proxy.map(|proxy| proxy.host().to_owned()))
    }

    #[test]
    fn the_schemes_own_variable_comes_first() {
        let cases = [
            ("ALL_PROXY=all HTTPS_PROXY=secure HTTP_PROXY=plain", "https://hub.test", Some("secure")),
            ("ALL_PROXY=all HTTPS_PROXY=secure HTTP_PROXY=plain", "http://hub.test", Some("plain")),
            ("ALL_PROXY=all HTTPS_PROXY=secure", "http://hub.test", Some("all")),
            ("HTTPS_PROXY=secure", "http://hub.test", None),
            ("HTTP_PROXY=plain", "https://hub.test", None),
            ("HTTPS_PROXY=upper https_proxy=lower", "https://hub.test", Some("lower")),
            ("HTTPS_PROXY=upper https_proxy=", "https://hub.test", None),
            ("ALL_PROXY=socks5://all HTTPS_PROXY=secure", "https://hub.test", Some("secure")),
            ("ALL_PROXY=all NO_PROXY=a.test,hub.test", "https://cdn.hub.test", None),
            ("ALL_PROXY=all NO_PROXY=hub.test", "https://github.test", Some("all")),
            ("ALL_PROXY=all no_proxy=127.0.0.1:81", "http://127.0.0.1:81", None),
            ("ALL_PROXY=all no_proxy=127.0.0.1:81", "http://127.0.0.1:82", Some("all")),
            ("ALL_PROXY=all NO_PROXY=*", "https://hub.test", None),
        ];
        for (variables, url, proxy) in cases {
            assert_eq!(chosen(variables, url).unwrap().as_deref(), proxy, "{url} with {variables}");
        }
        assert!(chosen("ALL_PROXY=socks5://all", "https://hub.test").unwrap_err().contains("SOCKS"));
    }
}
