//! Where images may come from, besides the request itself.

use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, open, openat};

/// By default, nowhere.
#[derive(Clone, Debug, Default)]
pub struct MediaAccess {
    domains: Vec<Domain>,
    /// With no link in it.
    folder: Option<PathBuf>,
}

#[derive(Clone, Debug)]
struct Domain {
    /// In lower case. With a dot at its start, it stands for all names that end so.
    host: String,
    port: Option<u16>,
}

impl MediaAccess {
    /// From `--allowed-media-domains` and `--allowed-local-media-path`. The error names the flag.
    pub fn new(domains: &[String], folder: Option<&Path>) -> Result<Self, String> {
        let names = domains.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty());
        let domain = |name: &str| {
            let cure = "give a host, such as example.com, *.example.com or example.com:8443";
            Domain::parse(name).ok_or_else(|| format!("--allowed-media-domains has {name:?}; {cure}"))
        };
        let resolve = |path: &Path| {
            let found = path.canonicalize().and_then(|found| found.read_dir().map(|_| found));
            found.map_err(|error| format!("--allowed-local-media-path is {path:?}: {error}; give a folder"))
        };
        let folder = folder.filter(|path| !path.as_os_str().is_empty()).map(resolve).transpose()?;
        Ok(Self { domains: names.map(domain).collect::<Result<_, _>>()?, folder })
    }

    pub(super) fn has_domains(&self) -> bool {
        !self.domains.is_empty()
    }

    pub(super) fn has_folder(&self) -> bool {
        self.folder.is_some()
    }

    pub(super) fn allows(&self, host: &str, port: u16) -> bool {
        let host = host.to_ascii_lowercase();
        let is_named = |own: &str| if own.starts_with('.') { host.ends_with(own) } else { host == own };
        self.domains.iter().any(|domain| is_named(&domain.host) && domain.port.is_none_or(|own| own == port))
    }

    /// A regular file that lies in the folder once all links are followed. A caller must not say why there is none,
    /// since that would tell of files elsewhere.
    pub(super) fn open(&self, path: &Path) -> Option<File> {
        let folder = self.folder.as_deref()?;
        let is_plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        // Opening a device can have effects, and opening a pipe waits.
        let path = is_plain.then(|| path.canonicalize().ok())?.filter(|path| path.is_file())?;
        let file = open_below(folder, path.strip_prefix(folder).ok()?).ok()?;
        file.metadata().ok()?.is_file().then_some(file)
    }
}

/// Follows no link, so that one which is put there after the check leads nowhere.
fn open_below(folder: &Path, path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let mut opened = open(folder, flags, Mode::empty())?;
    for part in path {
        opened = openat(&opened, part, flags, Mode::empty())?;
    }
    Ok(opened.into())
}

impl Domain {
    fn parse(name: &str) -> Option<Self> {
        let (host, port) = match name.rsplit_once(':').filter(|_| !name.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().ok()?)),
            None => (name, None),
        };
        let is_label = |label: &str| {
            !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let is_valid = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
            None => host.strip_prefix("*.").unwrap_or(host).split('.').all(is_label),
        };
        is_valid.then(|| Self { host: host.trim_start_matches('*').to_ascii_lowercase(), port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_allows_only_its_own_hosts_and_port() {
        let access = MediaAccess::new(&["A.example, *.b.example".into(), "c.example:8443".into()], None).unwrap();
        for (host, port) in [("a.example", 80), ("a.EXAMPLE", 9), ("x.y.b.example", 443), ("c.example", 8443)] {
            assert!(access.allows(host, port), "{host}:{port}");
        }
        for host in ["x.a.example", "xa.example", "a.example.org", "b.example", "xb.example", "c.example", ""] {
            assert!(!access.allows(host, 443), "{host}");
        }
        assert!(MediaAccess::new(&["[2001:db8::1]".into()], None).unwrap().allows("[2001:db8::1]", 80));
        for name in ["*", "https://a.example", "a.example/images", ".example", "a.example:http", "2001:db8::1"] {
            assert!(MediaAccess::new(&[name.into()], None).unwrap_err().contains(name));
        }
    }
}
